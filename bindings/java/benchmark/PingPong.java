import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpContext;
import org.openucx.jucx.ucp.UcpEndpoint;
import org.openucx.jucx.ucp.UcpEndpointParams;
import org.openucx.jucx.ucp.UcpMemMapParams;
import org.openucx.jucx.ucp.UcpParams;
import org.openucx.jucx.ucp.UcpRequest;
import org.openucx.jucx.ucp.UcpWorker;
import org.openucx.jucx.ucp.UcpWorkerParams;

/**
 * The twin of ping_pong.c; change both or neither. Takes a rank, 0 or 1, a folder in which the two
 * processes meet, and a number of rounds. Rank 0 prints the 8 B latency in us and the 1 MiB
 * bandwidth in GB/s, each the median of the later half of the rounds.
 */
public final class PingPong {
    private static final int ROUND_TRIPS = 20_000;
    private static final int LARGE = 1 << 20;
    private static final int WINDOW = 16;
    private static final int WINDOWS = 32;

    private final UcpWorker worker;
    private final UcpEndpoint endpoint;
    private final long buffer;
    private final int rank;

    private PingPong(UcpContext context, int rank, Path folder) throws Exception {
        this.rank = rank;
        worker = context.newWorker(new UcpWorkerParams());
        buffer = context.memoryMap(new UcpMemMapParams().allocate().setLength(LARGE)).getAddress();
        UcxUtils.getByteBufferView(buffer, LARGE).put(new byte[LARGE]);

        ByteBuffer address = worker.getAddress();
        byte[] bytes = new byte[address.remaining()];
        address.get(bytes);
        Files.move(Files.write(folder.resolve(rank + ".new"), bytes), folder.resolve("" + rank));
        Path peer = folder.resolve("" + (1 - rank));
        while (!Files.exists(peer)) {
            Thread.sleep(10);
        }
        endpoint = worker.newEndpoint(
            new UcpEndpointParams().setUcpAddress(ByteBuffer.wrap(Files.readAllBytes(peer))));
    }

    public static void main(String[] arguments) throws Exception {
        int rounds = Integer.parseInt(arguments[2]);
        double[] latency = new double[rounds];
        double[] bandwidth = new double[rounds];
        try (UcpContext context = new UcpContext(new UcpParams().requestTagFeature())) {
            PingPong self =
                new PingPong(context, Integer.parseInt(arguments[0]), Path.of(arguments[1]));
            for (int round = 0; round < rounds; round++) {
                long start = System.nanoTime();
                for (int trip = 0; trip < ROUND_TRIPS; trip++) {
                    self.roundTrip();
                }
                long middle = System.nanoTime();
                for (int window = 0; window < WINDOWS; window++) {
                    self.window();
                }
                self.roundTrip();
                latency[round] = (middle - start) / 1e3 / ROUND_TRIPS / 2;
                bandwidth[round] = (double) LARGE * WINDOW * WINDOWS / (System.nanoTime() - middle);
            }
            if (self.rank == 0) {
                System.out.println(lateMedian(latency) + " " + lateMedian(bandwidth));
            }
        }
    }

    private static double lateMedian(double[] values) {
        int half = values.length / 2;
        Arrays.sort(values, half, values.length);
        return values[half + (values.length - half) / 2];
    }

    private UcpRequest send(int size) {
        return endpoint.sendTaggedNonBlocking(buffer, size, 0, null);
    }

    private UcpRequest receive(int size) {
        return worker.recvTaggedNonBlocking(buffer, size, 0, -1, null);
    }

    private void finish(UcpRequest request) throws Exception {
        worker.progressRequest(request);
        if (request.getStatus() != 0) {
            throw new IllegalStateException("An operation failed with " + request.getStatus());
        }
    }

    private void roundTrip() throws Exception {
        finish(rank == 0 ? send(8) : receive(8));
        finish(rank == 0 ? receive(8) : send(8));
    }

    private void window() throws Exception {
        UcpRequest[] requests = new UcpRequest[WINDOW];
        for (int i = 0; i < WINDOW; i++) {
            requests[i] = rank == 0 ? send(LARGE) : receive(LARGE);
        }
        for (UcpRequest request : requests) {
            finish(request);
        }
    }
}
