import java.net.URI;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Lets a broker ask the test about each OAUTHBEARER token. The answer is when the token expires, in milliseconds. */
public class TokenCheck implements AuthenticateCallbackHandler {
    record Accepted(String value, long lifetimeMs, String principalName, Set<String> scope, Long startTimeMs)
            implements OAuthBearerToken {}

    @Override
    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback check) {
                try (var answer = URI.create(System.getenv("TOKEN_CHECK_URL") + check.tokenValue()).toURL().openStream()) {
                    long expires = Long.parseLong(new String(answer.readAllBytes()));
                    check.token(new Accepted(check.tokenValue(), expires, "gateway", Set.of(), null));
                } catch (java.io.IOException refused) {
                    check.error("invalid_token", null, null);
                }
            }
        }
    }

    @Override
    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    @Override
    public void close() {}
}
