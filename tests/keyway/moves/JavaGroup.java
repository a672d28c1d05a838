import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * A group with the default offset reset and commit interval. It prints each record's value and delay as it processes
 * it. Arguments: the brokers, the topic, the group, its protocol, the nanoseconds that a record takes, and the number
 * of members. Without the last two, it has three members of different speeds.
 */
public class JavaGroup {
  public static void main(String[] args) {
    Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "group.id", args[2], "metadata.max.age.ms", 2000,
        "group.protocol", args[3]);
    int members = args.length > 5 ? Integer.parseInt(args[5]) : 3;
    for (int member = 0; member < members; member++) {
      long workNanos = args.length > 4 ? Long.parseLong(args[4]) : member * 150_000L;
      new Thread(() -> {
        var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(args[1]));
        while (true) {
          for (var record : consumer.poll(Duration.ofMillis(100))) {
            LockSupport.parkNanos(workNanos);
            System.out.println(record.value() + "/" + (System.currentTimeMillis() - record.timestamp()));
          }
        }
      }).start();
    }
  }
}
