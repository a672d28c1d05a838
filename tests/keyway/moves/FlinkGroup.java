import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** A Flink job that prints each of `keyway verify`'s events. Arguments: the brokers, the topic and the group. */
public class FlinkGroup {
  public static void main(String[] args) throws Exception {
    var source = KafkaSource.<String>builder().setBootstrapServers(args[0]).setTopics(args[1]).setGroupId(args[2])
        .setStartingOffsets(OffsetsInitializer.earliest()).setProperty("partition.discovery.interval.ms", "2000")
        .setValueOnlyDeserializer(new SimpleStringSchema()).build();
    var job = StreamExecutionEnvironment.createLocalEnvironment(2);
    job.enableCheckpointing(2000);
    job.fromSource(source, WatermarkStrategy.noWatermarks(), "kafka").print();
    job.execute();
  }
}
