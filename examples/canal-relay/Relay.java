import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.serializer.SerializerFeature;
import com.alibaba.otter.canal.client.CanalConnector;
import com.alibaba.otter.canal.client.CanalConnectors;
import com.alibaba.otter.canal.protocol.CanalEntry.Column;
import com.alibaba.otter.canal.protocol.CanalEntry.Entry;
import com.alibaba.otter.canal.protocol.CanalEntry.EntryType;
import com.alibaba.otter.canal.protocol.CanalEntry.EventType;
import com.alibaba.otter.canal.protocol.CanalEntry.RowChange;
import com.alibaba.otter.canal.protocol.CanalEntry.RowData;
import com.alibaba.otter.canal.protocol.Message;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** Fetches from a Canal server, posts flat messages to Keyway, and acknowledges only after a 200. */
public class Relay {
  private static final HttpClient HTTP = HttpClient.newHttpClient();

  public static void main(String[] args) throws Exception {
    if (args.length != 4) {
      System.err.println("usage: HOST PORT DESTINATION URL, with KEYWAY_TOKEN where one is needed");
      System.exit(2);
    }
    var server = new InetSocketAddress(args[0], Integer.parseInt(args[1]));
    CanalConnector canal = CanalConnectors.newSingleConnector(server, args[2], "", "");
    canal.connect();
    canal.subscribe();
    canal.rollback();
    while (true) {
      Message batch = canal.getWithoutAck(200, 200L, TimeUnit.MILLISECONDS);
      if (batch.getId() == -1) {
        continue;
      }
      var messages = new ArrayList<Map<String, Object>>();
      for (Entry entry : batch.getEntries()) {
        if (entry.getEntryType() == EntryType.ROWDATA) {
          messages.add(flatten(batch.getId(), entry));
        }
      }
      // The whole batch is sent again after a failure: A B A B leaves a table as A B does.
      if (post(args[3], JSON.toJSONString(messages, SerializerFeature.WriteMapNullValue))) {
        canal.ack(batch.getId());
      } else {
        canal.rollback(batch.getId());
        Thread.sleep(1000);
      }
    }
  }

  /** False if trying again can help. Any other refusal ends the relay, with nothing lost. */
  private static boolean post(String url, String body) throws InterruptedException {
    var request = HttpRequest.newBuilder(URI.create(url)).timeout(Duration.ofSeconds(30));
    request.header("Content-Type", "application/json").POST(HttpRequest.BodyPublishers.ofString(body));
    if (System.getenv("KEYWAY_TOKEN") != null) {
      request.header("Authorization", "Bearer " + System.getenv("KEYWAY_TOKEN"));
    }
    try {
      var response = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
      int status = response.statusCode();
      if (status != 200 && status != 408 && status != 429 && status < 500) {
        throw new IllegalStateException("Keyway refuses the batch: " + response.body());
      }
      return status == 200;
    } catch (IOException error) {
      System.err.println("Keyway cannot be reached: " + error);
      return false;
    }
  }

  private static Map<String, Object> flatten(long batch, Entry entry) throws IOException {
    RowChange change = RowChange.parseFrom(entry.getStoreValue());
    List<Map<String, String>> data = new ArrayList<>();
    List<Map<String, String>> old = new ArrayList<>();
    List<String> keys = List.of();
    for (RowData row : change.getRowDatasList()) {
      boolean isDelete = change.getEventType() == EventType.DELETE;
      List<Column> image = isDelete ? row.getBeforeColumnsList() : row.getAfterColumnsList();
      keys = image.stream().filter(Column::getIsKey).map(Column::getName).toList();
      data.add(values(image));
      if (change.getEventType() == EventType.UPDATE) {
        Map<String, String> before = values(row.getBeforeColumnsList());
        image.stream().filter(column -> !column.getUpdated()).forEach(column -> before.remove(column.getName()));
        old.add(before);
      }
    }
    var message = new LinkedHashMap<String, Object>();
    message.put("id", batch);
    message.put("database", entry.getHeader().getSchemaName());
    message.put("table", entry.getHeader().getTableName());
    message.put("type", change.getEventType().name());
    message.put("isDdl", change.getIsDdl());
    message.put("sql", change.getSql());
    message.put("es", entry.getHeader().getExecuteTime());
    message.put("ts", System.currentTimeMillis());
    message.put("pkNames", keys.isEmpty() ? null : keys);
    message.put("data", data.isEmpty() ? null : data);
    message.put("old", old.isEmpty() ? null : old);
    return message;
  }

  private static Map<String, String> values(List<Column> columns) {
    var values = new LinkedHashMap<String, String>();
    columns.forEach(column -> values.put(column.getName(), column.getIsNull() ? null : column.getValue()));
    return values;
  }
}
