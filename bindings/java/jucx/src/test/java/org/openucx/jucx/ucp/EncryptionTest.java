package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.pattern;

import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.laneway.Counters;
import org.openucx.jucx.UcxException;

class EncryptionTest {
    private static final String KEY = "0123456789abcdef".repeat(4);
    private static final int SIZE = 100_000;

    private final List<UcpContext> contexts = new ArrayList<>();
    private final List<UcpConnectionRequest> requests = new ArrayList<>();
    private final List<Integer> errors = new ArrayList<>();

    @AfterEach
    void close() {
        contexts.forEach(UcpContext::close);
    }

    private UcpWorker worker(UcpParams params) {
        UcpContext context = new UcpContext(
            params.requestTagFeature().setConfig("TLS", "tcp").setConfig("NET_DEVICES", "lo"));
        contexts.add(context);
        return context.newWorker(new UcpWorkerParams());
    }

    private UcpEndpoint connectByListener(UcpWorker client, UcpWorker server) throws Exception {
        UcpListener listener = server.newListener(new UcpListenerParams()
            .setConnectionHandler(requests::add)
            .setSockAddr(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0)));
        UcpEndpoint endpoint = client.newEndpoint(new UcpEndpointParams()
            .setSocketAddress(listener.getAddress()).setPeerErrorHandlingMode()
            .setErrorHandler((failed, status, message) -> errors.add(status)));
        Pair.until(() -> requests.size() + errors.size() > 0, client, server);
        return endpoint;
    }

    private static void sendEncrypted(UcpEndpoint endpoint, UcpWorker from, UcpWorker to)
        throws Exception {
        long before = Counters.read("tcp.encrypted_rx_bytes");
        ByteBuffer target = ByteBuffer.allocateDirect(SIZE);
        UcpRequest receive = to.recvTaggedNonBlocking(target, null);
        endpoint.sendTaggedNonBlocking(pattern(SIZE, 1), null);
        Pair.until(receive::isCompleted, from, to);
        assertEquals(pattern(SIZE, 1), target);
        assertTrue(Counters.read("tcp.encrypted_rx_bytes") - before >= SIZE);
    }

    @Test
    void anAddressCarriesItsOwnKey() throws Exception {
        UcpWorker sender = worker(new UcpParams().requestEncryption());
        UcpWorker receiver = worker(new UcpParams().requestEncryption());
        sendEncrypted(
            sender.newEndpoint(new UcpEndpointParams().setUcpAddress(receiver.getAddress())),
            sender, receiver);
    }

    @Test
    void aListenerTakesItsKeyAsTextOrFromAFile(@TempDir Path folder) throws Exception {
        Path file = Files.writeString(Files.createTempFile(folder, "key", ""), KEY + "\n");
        UcpWorker client = worker(new UcpParams().setEncryptionKey(KEY));
        UcpWorker server = worker(new UcpParams().setEncryptionKeyFile(file));
        UcpEndpoint endpoint = connectByListener(client, server);
        server.newEndpoint(new UcpEndpointParams().setConnectionRequest(requests.get(0))
            .setPeerErrorHandlingMode());
        sendEncrypted(endpoint, client, server);
    }

    @Test
    void aClientWithAnotherKeyReachesNoHandler() throws Exception {
        connectByListener(worker(new UcpParams().setEncryptionKey(KEY + "!")),
                          worker(new UcpParams().setEncryptionKey(KEY)));
        assertEquals(1, errors.size());
        assertEquals(List.of(), requests);
    }

    @ParameterizedTest
    @ValueSource(ints = {1, 10_000})
    void aKeyThatIsRefusedIsNotShown(int repeats) {
        UcpParams params = new UcpParams().setEncryptionKey("secret".repeat(repeats));
        assertFalse(
            assertThrows(UcxException.class, () -> worker(params)).getMessage().contains("secret"));
    }
}
