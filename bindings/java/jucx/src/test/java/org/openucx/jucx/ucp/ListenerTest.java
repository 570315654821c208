package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.pattern;

import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

@ExtendWith(GcPressure.class)
class ListenerTest {
    private final List<UcpConnectionRequest> requests = new ArrayList<>();
    private final List<Integer> errors = new ArrayList<>();

    private UcpListener listen(UcpWorker worker, int port) {
        return worker.newListener(new UcpListenerParams().setConnectionHandler(requests::add)
            .setSockAddr(new InetSocketAddress(InetAddress.getLoopbackAddress(), port)));
    }

    private UcpEndpoint connect(Pair pair, UcpListener listener) throws Exception {
        UcpEndpoint client = pair.sender.newEndpoint(new UcpEndpointParams()
            .setSocketAddress(listener.getAddress()).sendClientId().setPeerErrorHandlingMode()
            .setErrorHandler((endpoint, status, message) -> {
                errors.add(status);
                endpoint.close();
            }));
        pair.until(() -> requests.size() == 1);
        return client;
    }

    @Test
    void acceptsOnAnotherWorkerAndNoticesTheClose() throws Exception {
        try (Pair pair = new Pair("shm,tcp")) {
            UcpListener listener = listen(pair.receiver, 0);
            assertNotEquals(0, listener.getAddress().getPort());
            UcpEndpoint client = connect(pair, listener);
            UcpConnectionRequest request = requests.get(0);
            assertEquals(77, request.getClientId());

            UcpWorker third = pair.receiverContext.newWorker(new UcpWorkerParams());
            UcpEndpointParams accept =
                new UcpEndpointParams().setConnectionRequest(request).setPeerErrorHandlingMode();
            UcpEndpoint server = third.newEndpoint(accept);
            assertThrows(UcxException.class, () -> third.newEndpoint(accept));
            assertThrows(UcxException.class, request::reject);
            listener.close();

            ByteBuffer target = ByteBuffer.allocateDirect(64);
            UcpRequest receive = pair.sender.recvTaggedNonBlocking(target, null);
            server.sendTaggedNonBlocking(pattern(64, 1), null);
            Pair.until(receive::isCompleted, pair.sender, third);
            assertEquals(pattern(64, 1), target);
            assertEquals(listener.getAddress(), client.getRemoteAddress());
            assertEquals(listener.getAddress(), server.getLocalAddress());
            assertEquals(client.getLocalAddress(), request.getClientAddress());
            assertNull(pair.endpoint.getLocalAddress());

            server.closeNonBlockingForce();
            Pair.until(() -> !errors.isEmpty(), pair.sender, third);
            assertEquals(List.of(STATUS.UCS_ERR_CONNECTION_RESET), errors);
            assertNull(client.getNativeId());
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void rejectsWhenToldToOrClosed(boolean close) throws Exception {
        try (Pair pair = new Pair("shm,tcp")) {
            UcpListener listener = listen(pair.receiver, 0);
            connect(pair, listener);
            if (close) {
                listener.close();
            } else {
                requests.get(0).reject();
            }
            pair.until(() -> !errors.isEmpty());
            assertEquals(List.of(STATUS.UCS_ERR_REJECTED), errors);
            assertThrows(UcxException.class, requests.get(0)::reject);
        }
    }

    @Test
    void namesAnAddressInUse() {
        try (Pair pair = new Pair("tcp")) {
            int port = listen(pair.receiver, 0).getAddress().getPort();
            UcxException error = assertThrows(UcxException.class, () -> listen(pair.sender, port));
            assertEquals(STATUS.UCS_ERR_BUSY, error.getStatus());
            assertTrue(error.getMessage().contains(":" + port), error.getMessage());
        }
    }

    @Test
    void convertsSocketAddresses() {
        for (String host : new String[] {"127.0.0.1", "::1", "fe80::1%3"}) {
            InetSocketAddress address = new InetSocketAddress(host, 65000);
            assertEquals(address.toString(),
                         SocketAddresses.decode(SocketAddresses.encode(address)).toString());
        }
        assertThrows(UcxException.class,
                     () -> SocketAddresses.encode(InetSocketAddress.createUnresolved("name", 1)));
    }
}
