import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.ConcurrentMessageListenerContainer;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.MessageListener;

/** Prints a topic's records in the order that they are handled. Arguments: brokers, topic, count, spring|parallel. */
public class Consumers {
  public static void main(String[] args) throws Exception {
    String codecs = "org.apache.kafka.common.serialization.String";
    var settings = new HashMap<String, Object>(Map.of(
        "bootstrap.servers", args[0], "group.id", args[1] + args[3], "auto.offset.reset", "earliest", "enable.auto.commit", false,
        "key.deserializer", codecs + "Deserializer", "value.deserializer", codecs + "Deserializer",
        "key.serializer", codecs + "Serializer", "value.serializer", codecs + "Serializer"));
    var left = new CountDownLatch(Integer.parseInt(args[2]));
    MessageListener<String, String> handle = (ConsumerRecord<String, String> record) -> {
      LockSupport.parkNanos(ThreadLocalRandom.current().nextLong(2_000_000));
      System.out.println("handled " + record.key() + " " + record.value());
      left.countDown();
    };
    if (args[3].equals("spring")) {
      var properties = new ContainerProperties(args[1]);
      properties.setMessageListener(handle);
      var container = new ConcurrentMessageListenerContainer<>(new DefaultKafkaConsumerFactory<String, String>(settings), properties);
      container.setConcurrency(3);
      container.start();
    } else {
      var options = ParallelConsumerOptions.<String, String>builder().consumer(new KafkaConsumer<>(settings));
      var processor = ParallelStreamProcessor.createEosStreamProcessor(
          options.ordering(ParallelConsumerOptions.ProcessingOrder.KEY).maxConcurrency(16).build());
      processor.subscribe(List.of(args[1]));
      processor.poll(context -> handle.onMessage(context.getSingleConsumerRecord()));
    }
    boolean isDone = left.await(90, TimeUnit.SECONDS);
    if (args[3].equals("spring")) {
      var template = new KafkaTemplate<String, String>(new DefaultKafkaProducerFactory<>(settings));
      for (int key = 0; key < 50; key++) {
        System.out.println("placed " + template.send(args[1], "clé-" + key, "-").get().getRecordMetadata().partition());
      }
    }
    Runtime.getRuntime().halt(isDone ? 0 : 1);
  }
}
