import java.nio.file.Files;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;

/** A Kafka Streams application that does what JavaGroup does, and takes the same arguments. */
public class StreamsGroup {
  public static void main(String[] args) throws Exception {
    var settings = new Properties();
    settings.putAll(Map.of("bootstrap.servers", args[0], "application.id", args[2], "group.protocol", args[3],
        "num.stream.threads", 2, "metadata.max.age.ms", 2000, "commit.interval.ms", 2000,
        "state.dir", Files.createTempDirectory("streams").toString()));
    var builder = new StreamsBuilder();
    builder.stream(args[1], Consumed.with(Serdes.String(), Serdes.String())).foreach((key, value) -> System.out.println(value));
    new KafkaStreams(builder.build(), settings).start();
    Thread.currentThread().join();
  }
}
