import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.IOException;
import java.io.StringReader;
import java.io.UncheckedIOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.Properties;

/** Debezium, posting each batch of changes once and printing every refusal. Arguments: PostgreSQL's port, and the URL. */
public class PostgresCapture {
  public static void main(String[] args) throws IOException {
    var settings = new Properties();
    settings.load(new StringReader("""
        name=test
        topic.prefix=db
        connector.class=io.debezium.connector.postgresql.PostgresConnector
        plugin.name=pgoutput
        database.hostname=127.0.0.1
        database.user=postgres
        database.password=unused
        database.dbname=postgres
        max.batch.size=200
        converter.schemas.enable=false
        offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
        """));
    settings.setProperty("database.port", args[0]);
    var http = HttpClient.newHttpClient();
    DebeziumEngine.create(Json.class).using(settings).notifying((changes, committer) -> {
      // A list prints as a JSON array, with null for each tombstone.
      var body = HttpRequest.BodyPublishers.ofString(changes.stream().map(ChangeEvent::value).toList().toString());
      var request = HttpRequest.newBuilder(URI.create(args[1])).header("Content-Type", "application/json").POST(body);
      try {
        var response = http.send(request.build(), HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) {
          System.out.println("refused: " + response.body());
        }
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
      for (var change : changes) {
        committer.markProcessed(change);
      }
      committer.markBatchFinished();
    }).build().run();
  }
}
