import com.google.protobuf.ByteString;
import dev.tenside.v1.CloseSessionRequest;
import dev.tenside.v1.CreateSessionRequest;
import dev.tenside.v1.DownloadRequest;
import dev.tenside.v1.Dtype;
import dev.tenside.v1.Matmul;
import dev.tenside.v1.RegisterProgramRequest;
import dev.tenside.v1.RunRequest;
import dev.tenside.v1.Step;
import dev.tenside.v1.TensorData;
import dev.tenside.v1.TensorHandle;
import dev.tenside.v1.TensorServiceGrpc;
import dev.tenside.v1.TensorServiceGrpc.TensorServiceBlockingV2Stub;
import dev.tenside.v1.TopK;
import dev.tenside.v1.UploadHeader;
import dev.tenside.v1.UploadRequest;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.Metadata;
import io.grpc.StatusException;
import io.grpc.stub.MetadataUtils;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.List;

/**
 * Streams a matrix of 6 MiB up to a Tenside server, searches it with a stored program, streams every
 * score down, and reads an error's reason.
 *
 * <pre>mvn -q compile exec:java -Dexec.mainClass=Stream [-Dexec.args=ADDRESS]</pre>
 */
public final class Stream {
  private static final int ROWS = 4096;
  private static final int WIDTH = 384;
  private static final int QUERIES = 300;
  private static final int CHUNK_BYTES = 1 << 20;
  private static final Metadata.Key<String> SESSION =
      Metadata.Key.of("tenside-session", Metadata.ASCII_STRING_MARSHALLER);
  private static final Metadata.Key<String> REASON =
      Metadata.Key.of("tenside-reason", Metadata.ASCII_STRING_MARSHALLER);

  private final TensorServiceBlockingV2Stub session;

  private Stream(TensorServiceBlockingV2Stub client) throws StatusException {
    var opened = client.createSession(CreateSessionRequest.getDefaultInstance());
    var headers = new Metadata();
    headers.put(SESSION, opened.getSession().getId());
    session = client.withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers));
  }

  public static void main(String[] args) throws StatusException, InterruptedException {
    var address = args.length > 0 ? args[0] : "127.0.0.1:50051";
    var channel = Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build();
    try {
      new Stream(TensorServiceGrpc.newBlockingV2Stub(channel)).run();
    } finally {
      channel.shutdownNow();
    }
  }

  private void run() throws StatusException, InterruptedException {
    try {
      var table = sample(ROWS * WIDTH);
      System.out.printf("uploaded %d bytes%n", upload("docs", ROWS, WIDTH, table).getSizeBytes());

      session.registerProgram(program());
      // The queries are the table's first rows.
      var best = search(QUERIES, WIDTH, table.substring(0, 4 * QUERIES * WIDTH));
      System.out.printf("nearest to row 0: %d %d %d%n", best.get(0), best.get(1), best.get(2));

      var scores = download("scores");
      int count = scores.remaining();
      System.out.printf("downloaded %d scores, the last %.0f%n", count, scores.get(count - 1));

      try {
        search(1, 2, table.substring(0, 8));
      } catch (StatusException error) {
        var reason = error.getTrailers().get(REASON);
        System.out.printf("a narrow query: %s: %s%n", reason, error.getStatus().getDescription());
      }
    } finally {
      session.closeSession(CloseSessionRequest.getDefaultInstance());
    }
  }

  /** Scores each query against the table, and picks the best three rows. */
  private static RegisterProgramRequest program() {
    var product = Matmul.newBuilder().setA("q").setB("docs").setTransposeB(true);
    var topK = TopK.newBuilder().setInput("all").setK(3);
    return RegisterProgramRequest.newBuilder()
        .setName("search")
        .addParameters("q")
        .addSteps(Step.newBuilder().addOutputs("all").setMatmul(product))
        .addSteps(Step.newBuilder().addOutputs("best").addOutputs("rows").setTopK(topK))
        .addAllResults(List.of("all", "rows"))
        .build();
  }

  /** Fetches the best rows, and leaves every score on the server under the name "scores". */
  private List<Long> search(long rows, long width, ByteString data) throws StatusException {
    var queries = TensorData.newBuilder().setDtype(Dtype.DTYPE_F32).addShape(rows).addShape(width);
    var request =
        RunRequest.newBuilder()
            .setProgram("search")
            .putInputs("q", queries.setData(data).build())
            .addFetch("rows")
            .putKeep("all", "scores")
            .setAsValues(true);
    return session.run(request.build()).getOutputsOrThrow("rows").getIntValuesList();
  }

  private TensorHandle upload(String name, long rows, long width, ByteString data)
      throws StatusException, InterruptedException {
    var header = UploadHeader.newBuilder().setName(name).setDtype(Dtype.DTYPE_F32);
    header.addShape(rows).addShape(width);
    var stream = session.upload();
    stream.write(UploadRequest.newBuilder().setHeader(header).build());
    for (int start = 0; start < data.size(); start += CHUNK_BYTES) {
      var chunk = data.substring(start, Math.min(start + CHUNK_BYTES, data.size()));
      stream.write(UploadRequest.newBuilder().setChunk(chunk).build());
    }
    stream.halfClose();
    return stream.read().getTensor();
  }

  private FloatBuffer download(String name) throws StatusException, InterruptedException {
    var stream = session.download(DownloadRequest.newBuilder().setName(name).build());
    var bytes = ByteBuffer.allocate(Math.toIntExact(stream.read().getHeader().getLength()));
    while (stream.hasNext()) {
      stream.read().getChunk().copyTo(bytes);
    }
    return bytes.flip().order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer();
  }

  /** Stands in for embeddings, with numbers from -8 to 7. */
  private static ByteString sample(int count) {
    var bytes = ByteBuffer.allocate(4 * count).order(ByteOrder.LITTLE_ENDIAN);
    for (int state = 1; bytes.hasRemaining(); ) {
      state = state * 1664525 + 1013904223;
      bytes.putFloat(state >> 28);
    }
    return ByteString.copyFrom(bytes.flip());
  }
}
