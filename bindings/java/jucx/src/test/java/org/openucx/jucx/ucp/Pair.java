package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.util.Random;
import java.util.function.BooleanSupplier;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Two workers in contexts of their own, and an endpoint from the first to the second. */
final class Pair implements AutoCloseable {
    final UcpContext senderContext;
    final UcpContext receiverContext;
    final UcpWorker sender;
    final UcpWorker receiver;
    final UcpEndpoint endpoint;

    Pair() {
        this("shm");
    }

    Pair(String transports) {
        senderContext = context(transports);
        receiverContext = context(transports);
        sender = senderContext.newWorker(new UcpWorkerParams().setClientId(77));
        receiver = receiverContext.newWorker(new UcpWorkerParams());
        endpoint = sender.newEndpoint(new UcpEndpointParams().setUcpAddress(receiver.getAddress()));
    }

    static UcpContext context(String transports) {
        return new UcpContext(new UcpParams().requestTagFeature().requestAmFeature()
            .requestRmaFeature().requestStreamFeature().requestWakeupFeature()
            .setConfig("TLS", transports).setConfig("NET_DEVICES", "lo"));
    }

    /** The same bytes for the same arguments. */
    static ByteBuffer pattern(int size, long seed) {
        byte[] bytes = new byte[size];
        new Random(seed).nextBytes(bytes);
        return ByteBuffer.allocateDirect(size).put(0, bytes);
    }

    static long at(ByteBuffer buffer) {
        return UcxUtils.getAddress(buffer);
    }

    static void until(BooleanSupplier condition, UcpWorker... workers) throws Exception {
        long deadline = System.nanoTime() + 60_000_000_000L;
        while (!condition.getAsBoolean()) {
            assertTrue(System.nanoTime() < deadline, "the condition did not come about");
            int events = 0;
            for (UcpWorker worker : workers) {
                events += worker.progress();
            }
            if (events == 0) {
                Thread.yield();
            }
        }
    }

    void until(BooleanSupplier condition) throws Exception {
        until(condition, sender, receiver);
    }

    /** Waits for each request and asserts that it succeeded. */
    void succeed(UcpRequest... requests) throws Exception {
        for (UcpRequest request : requests) {
            until(request::isCompleted);
            assertEquals(STATUS.UCS_OK, request.getStatus());
        }
    }

    UcpRequest sendAm(int id, ByteBuffer data, long flags) {
        return endpoint.sendAmNonBlocking(id, 0, 0, at(data), data.remaining(), flags,
                                          new Outcome(data));
    }

    @Override
    public void close() {
        senderContext.close();
        receiverContext.close();
    }
}
