import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.List;
import java.util.Properties;

/** Debezium, posting each batch of changes as it is. Arguments: MariaDB's port, and the URLs to post to. */
public class Capture {
  private static final HttpClient HTTP = HttpClient.newHttpClient();

  public static void main(String[] args) throws IOException {
    var settings = new Properties();
    settings.load(new java.io.StringReader("""
        name=example
        topic.prefix=db
        connector.class=io.debezium.connector.mariadb.MariaDbConnector
        database.hostname=127.0.0.1
        database.user=cdc
        database.password=cdc
        database.server.id=101
        database.include.list=shop
        max.batch.size=200
        converter.schemas.enable=false
        offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
        schema.history.internal=io.debezium.relational.history.MemorySchemaHistory
        """));
    settings.setProperty("database.port", args[0]);
    DebeziumEngine.create(Json.class).using(settings).notifying((changes, committer) -> {
      // A list prints as a JSON array, with null for each tombstone.
      String body = changes.stream().map(ChangeEvent::value).toList().toString();
      for (String url : List.of(args).subList(1, args.length)) {
        post(url, body);
      }
      for (var change : changes) {
        committer.markProcessed(change);
      }
      committer.markBatchFinished();
    }).build().run();
  }

  private static void post(String url, String body) throws InterruptedException {
    var request = HttpRequest.newBuilder(URI.create(url)).header("Content-Type", "application/json");
    String failure = "";
    for (int attempt = 0; attempt < 60; attempt++) {
      try {
        var post = request.POST(HttpRequest.BodyPublishers.ofString(body)).build();
        var response = HTTP.send(post, HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() == 200) {
          return;
        }
        failure = response.body();
      } catch (IOException error) {
        failure = error.toString();
      }
      Thread.sleep(1000);
    }
    throw new IllegalStateException(failure);
  }
}
