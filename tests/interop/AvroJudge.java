import io.apicurio.registry.serde.avro.AvroKafkaDeserializer;
import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Map;
import org.apache.avro.NameValidator;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.EncoderFactory;

/**
 * Each line of input is a schema, a tab, and a framed value in base64. Each line of output is that value in Avro's JSON.
 * With the URL of a registry as its argument, Apicurio's deserializer reads the values.
 */
public class AvroJudge {
    public static void main(String[] arguments) throws Exception {
        var apicurio = new AvroKafkaDeserializer<Object>();
        if (arguments.length > 0) {
            apicurio.configure(Map.of("apicurio.registry.url", arguments[0], "apicurio.registry.as-confluent", "true",
                "apicurio.registry.headers.enabled", "false"), false);
        }
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            String[] parts = line.split("\t");
            Schema schema = new Schema.Parser(NameValidator.NO_VALIDATION).setValidateDefaults(false).parse(parts[0]);
            byte[] framed = Base64.getDecoder().decode(parts[1]);
            Object value = arguments.length > 0 ? apicurio.deserialize("topic", framed)
                : new GenericDatumReader<>(schema).read(null, DecoderFactory.get().binaryDecoder(framed, 5, framed.length - 5, null));
            var json = new ByteArrayOutputStream();
            var encoder = EncoderFactory.get().jsonEncoder(schema, json);
            new GenericDatumWriter<>(schema).write(value, encoder);
            encoder.flush();
            System.out.println(json.toString(StandardCharsets.UTF_8));
        }
        System.exit(0);
    }
}
