import java.io.IOException;
import java.io.PrintWriter;
import java.util.List;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;
import org.apache.kudu.ColumnSchema.ColumnSchemaBuilder;
import org.apache.kudu.Schema;
import org.apache.kudu.Type;
import org.apache.kudu.client.CreateTableOptions;
import org.apache.kudu.client.KuduClient;
import org.apache.kudu.client.KuduSession;
import org.apache.kudu.client.KuduTable;
import org.apache.kudu.client.Operation;
import org.apache.kudu.client.RowResult;

/**
 * Flink, four tasks wide, applies change topics to Kudu tables, and each table is then saved as TOPIC.tsv.
 * Arguments: the brokers, Kudu's master, and TOPIC=FORMAT for each topic.
 */
public class Apply {
  public static void main(String[] args) throws Exception {
    var settings = new Configuration();
    for (String name : List.of("rest.address", "rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host")) {
      settings.setString(name, "127.0.0.1");
    }
    var flink = StreamExecutionEnvironment.createLocalEnvironment(4, settings);
    var tables = StreamTableEnvironment.create(flink);
    String master = args[1];
    var topics = List.of(args).subList(2, args.length).stream().map(topic -> topic.split("=")).toList();
    try (var kudu = new KuduClient.KuduClientBuilder(master).build()) {
      for (String[] topic : topics) {
        String name = topic[0];
        var columns = List.of(
            new ColumnSchemaBuilder("id", Type.INT32).key(true).build(),
            new ColumnSchemaBuilder("name", Type.STRING).build(),
            new ColumnSchemaBuilder("description", Type.STRING).nullable(true).build());
        kudu.createTable(name, new Schema(columns), new CreateTableOptions().setNumReplicas(1).addHashPartitions(List.of("id"), 2));
        tables.executeSql("""
            CREATE TABLE %s (id INT, name STRING, description STRING) WITH ('connector'='kafka', 'topic'='%1$s',
              'properties.bootstrap.servers'='%s', 'format'='%s',
              'scan.startup.mode'='earliest-offset', 'scan.bounded.mode'='latest-offset')
            """.formatted(name, args[0], topic[1]));
        // No shuffle and no sorting: each task applies its partitions' records as they come.
        tables.toChangelogStream(tables.from(name)).sinkTo((Sink<Row>) context -> new Writer(master, name));
      }
      flink.execute();
      for (String[] topic : topics) {
        try (var file = new PrintWriter(topic[0] + ".tsv")) {
          for (RowResult row : kudu.newScannerBuilder(kudu.openTable(topic[0])).build()) {
            file.println(row.getInt(0) + "\t" + row.getString(1) + "\t" + (row.isNull(2) ? "NULL" : row.getString(2)));
          }
        }
      }
    }
    System.exit(0);
  }

  static class Writer implements SinkWriter<Row> {
    private final KuduClient client;
    private final KuduTable table;
    private final KuduSession session;

    Writer(String master, String name) throws IOException {
      client = new KuduClient.KuduClientBuilder(master).build();
      table = client.openTable(name);
      session = client.newSession();
      session.setIgnoreAllNotFoundRows(true);
    }

    @Override
    public void write(Row row, Context context) throws IOException {
      if (row.getKind() == RowKind.UPDATE_BEFORE) {
        return;
      }
      Operation operation = row.getKind() == RowKind.DELETE ? table.newDelete() : table.newUpsert();
      for (int column = 0; column < (row.getKind() == RowKind.DELETE ? 1 : 3); column++) {
        operation.getRow().addObject(column, row.getField(column));
      }
      var response = session.apply(operation);
      if (response.hasRowError()) {
        throw new IOException(response.getRowError().toString());
      }
    }

    @Override
    public void flush(boolean isLast) {}

    @Override
    public void close() throws IOException {
      client.close();
    }
  }
}
