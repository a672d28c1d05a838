import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.stream.IntStream;
import org.openapitools.client.ApiClient;
import org.openapitools.client.ApiException;
import org.openapitools.client.api.EventsApi;
import org.openapitools.client.model.EventRecord;
import org.openapitools.client.model.EventResult;
import org.openapitools.client.model.Problem;
import org.openapitools.client.model.Records;

/** Sends four kinds of record with the generated client. Arguments: the gateway's URL and a topic. */
public class Send {
  /** Sends again only what is not written, in order and with the same ids. */
  static void send(ApiClient client, String topic, List<EventRecord> pending) throws Exception {
    for (int attempt = 0; attempt < 30; attempt++) {
      long seconds = 1;
      try {
        new EventsApi(client).sendRecords(topic, new Records().records(pending), false, null, null);
        return;
      } catch (ApiException error) {
        var headers = error.getResponseHeaders();
        if (headers != null && headers.allValues("Content-Type").contains("application/problem+json")) {
          Problem problem = client.getObjectMapper().readValue(error.getResponseBody(), Problem.class);
          if (!problem.getRetryable()) {
            throw error;
          }
          pending = unwritten(pending, problem.getResults());
          System.out.println(problem.getCode() + ": " + pending.size() + " left");
          seconds = headers.firstValueAsLong("Retry-After").orElse(1);
        }
      }
      Thread.sleep(1000 * seconds);
    }
    throw new IllegalStateException(pending.size() + " records are still not written");
  }

  static List<EventRecord> unwritten(List<EventRecord> records, List<EventResult> results) {
    if (results == null || results.isEmpty()) {
      return records;
    }
    var indexes = IntStream.range(0, records.size());
    return indexes.filter(i -> !List.of("written", "skipped").contains(results.get(i).getStatus())).mapToObj(records::get).toList();
  }

  public static void main(String[] args) throws Exception {
    var client = new ApiClient();
    client.updateBaseUri(args[0]);
    if (System.getenv("KEYWAY_TOKEN") != null) {
      client.setRequestInterceptor(request -> request.header("Authorization", "Bearer " + System.getenv("KEYWAY_TOKEN")));
    }
    var records = List.of(
        new EventRecord().value(Map.of("state", "paid")),
        new EventRecord().valueText("shipped"),
        new EventRecord().valueBase64(Base64.getEncoder().encodeToString(new byte[] {0, -1})),
        new EventRecord().tombstone(true));
    records.forEach(record -> record.key("order-1").id(UUID.randomUUID().toString()));
    send(client, args[1], records);
  }
}
