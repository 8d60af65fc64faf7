import dev.tenside.v1.Dtype;
import dev.tenside.v1.RunRequest;
import dev.tenside.v1.TensorData;
import dev.tenside.v1.TensorServiceGrpc;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.StatusException;

/**
 * Asks a question of shared/ask, the search that docs/getting-started.md builds.
 *
 * <pre>mvn -q compile exec:java [-Dexec.args=HOST:PORT | -Dexec.args=unix:///PATH]</pre>
 */
public final class Search {
  private Search() {}

  public static void main(String[] args) throws StatusException {
    var question = TensorData.newBuilder().addStringValues("I forgot my password");
    var team = TensorData.newBuilder().setDtype(Dtype.DTYPE_I64).addIntValues(2);
    var request =
        RunRequest.newBuilder()
            .setProgram("shared/ask")
            .putInputs("question", question.build())
            .putInputs("team", team.build())
            .setAsValues(true);

    var address = args.length > 0 ? args[0] : "127.0.0.1:50051";
    var channel = Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build();
    try {
      var answer = TensorServiceGrpc.newBlockingV2Stub(channel).run(request.build());
      var scores = answer.getOutputsOrThrow("scores");
      var texts = answer.getOutputsOrThrow("texts");
      for (int at = 0; at < texts.getStringValuesCount(); at++) {
        System.out.printf("%.1f %s%n", scores.getValues(at), texts.getStringValues(at));
      }
    } finally {
      channel.shutdownNow();
    }
  }
}
