package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_REPLY;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_RNDV;

import java.lang.ref.WeakReference;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Mistakes give exceptions or nothing. A dead JVM fails the whole run. */
@ExtendWith(GcPressure.class)
class SafetyTest {
    private static void refused(String remedy, Runnable action) {
        String message = assertThrows(UcxException.class, action::run).getMessage();
        assertTrue(message.contains(remedy), message);
    }

    private static UcxCallback onSuccess(Runnable action) {
        return new UcxCallback() {
            @Override
            public void onSuccess(UcpRequest request) {
                action.run();
            }
        };
    }

    @Test
    void aBufferIsReachableForJustAsLongAsItsOperation() throws Exception {
        try (Pair pair = new Pair()) {
            ByteBuffer source = pattern(4 << 20, 1);
            WeakReference<ByteBuffer> weak = new WeakReference<>(source);
            UcpRequest send = pair.endpoint.sendTaggedNonBlocking(source, null);
            source = null;
            System.gc();
            assertFalse(send.isCompleted());
            assertNotNull(weak.get());

            ByteBuffer target = ByteBuffer.allocateDirect(4 << 20);
            pair.succeed(pair.receiver.recvTaggedNonBlocking(target, null), send);
            assertEquals(pattern(4 << 20, 1), target);
            System.gc();
            assertNull(weak.get());
            assertTrue(send.isCompleted());
        }
    }

    @Test
    void refusesBadArguments() {
        try (Pair pair = new Pair()) {
            UcpEndpoint endpoint = pair.endpoint;
            UcpWorker worker = pair.sender;
            ByteBuffer heap = ByteBuffer.allocate(8);
            ByteBuffer direct = ByteBuffer.allocateDirect(8);
            refused("allocateDirect", () -> endpoint.sendTaggedNonBlocking(heap, null));
            refused("allocateDirect", () -> endpoint.recvStreamNonBlocking(heap, 0, null));
            refused("allocateDirect", () -> worker.recvTaggedNonBlocking(heap, null));
            refused("allocateDirect", () -> pair.senderContext.registerMemory(heap));
            refused("writable",
                    () -> worker.recvTaggedNonBlocking(direct.asReadOnlyBuffer(), null));
            refused("Address 0", () -> endpoint.sendTaggedNonBlocking(0, 8, 0, null));
            refused("Address 0", () -> endpoint.sendAmNonBlocking(1, 0, 8, 0, 0, 0, null));
            refused("negative", () -> endpoint.sendTaggedNonBlocking(at(direct), -1, 0, null));
            refused("MEMORY_TYPE",
                    () -> endpoint.sendTaggedNonBlocking(at(direct), 8, 0, null, 99));
            refused("one size for each",
                    () -> endpoint.sendTaggedNonBlocking(new long[1], new long[2], 0, null));
            refused("65535", () -> endpoint.sendAmNonBlocking(65536, 0, 0, 0, 0, 0, null));
            refused("65535", () -> worker.removeAmRecvHandler(-1));
            refused("UCS_INPROGRESS", () -> worker.recvAmDataNonBlocking(8, 0, 0, null, null));
            refused("2 GiB", () -> UcxUtils.getByteBufferView(at(direct), 1L << 31));
            refused("exactly one", () -> worker.newEndpoint(new UcpEndpointParams()));
            refused("setSockAddr", () -> worker.newListener(new UcpListenerParams()));
            refused("requestTagFeature", () -> new UcpContext(new UcpParams()));
            refused("RNDV_THRESH", () -> new UcpContext(
                new UcpParams().requestTagFeature().setConfig("RNDV_THRESH", "much")));
            refused("rewind", () -> worker.newEndpoint(
                new UcpEndpointParams().setUcpAddress(worker.getAddress().limit(0))));
            refused("endpoint", () -> worker.newEndpoint(
                new UcpEndpointParams().setUcpAddress(worker.getAddress().limit(20))));
            assertThrows(NullPointerException.class,
                         () -> endpoint.putNonBlocking(direct, 0, null, null));
        }
    }

    @Test
    void namesAMissingFeature() {
        try (UcpContext context =
                 new UcpContext(new UcpParams().requestRmaFeature().setConfig("TLS", "self"))) {
            UcpWorker worker = context.newWorker(new UcpWorkerParams());
            refused("requestTagFeature", () -> worker.tagProbeNonBlocking(0, 0, true));
            refused("requestAmFeature", () -> worker.removeAmRecvHandler(1));
            refused("requestWakeupFeature", worker::waitForEvents);
        }
    }

    @Test
    void closesInAnyOrderAndTwice() throws Exception {
        Random random = new Random(3);
        for (int round = 0; round < 40; round++) {
            try (Pair pair = new Pair(round % 2 == 0 ? "shm,tcp" : "tcp")) {
                ByteBuffer buffer = ByteBuffer.allocateDirect(1 << 20);
                UcpWorker worker = pair.sender;
                UcpMemory memory = pair.senderContext.registerMemory(buffer);
                UcpMemory remote = pair.receiverContext.registerMemory(pattern(1 << 20, 0));
                UcpRemoteKey key = pair.endpoint.unpackRemoteKey(remote.getRemoteKeyBuffer());
                UcpListener listener = worker.newListener(new UcpListenerParams()
                    .setSockAddr(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0))
                    .setConnectionHandler(UcpConnectionRequest::reject));
                List<Outcome> outcomes = List.of(new Outcome(), new Outcome(), new Outcome());
                worker.recvTaggedNonBlocking(buffer, outcomes.get(0));
                pair.endpoint.sendTaggedNonBlocking(buffer, outcomes.get(1));
                pair.endpoint.getNonBlocking(remote.getAddress(), key, at(buffer), 1 << 20,
                    outcomes.get(2), new UcpRequestParams().setMemoryHandle(memory));

                List<Runnable> closers = new ArrayList<>(List.of(
                    pair.senderContext::close, worker::close, memory::close, key::close,
                    listener::close, pair.endpoint::closeNonBlockingForce,
                    pair.endpoint::closeNonBlockingFlush));
                closers.addAll(List.copyOf(closers));
                Collections.shuffle(closers, random);
                closers.forEach(Runnable::run);
                pair.endpoint.close();

                outcomes.forEach(outcome -> assertEquals(1, outcome.statuses.size()));
                assertThrows(UcxException.class, worker::progress);
                refused("closed", worker::getAddress);
                refused("closed", worker::waitForEvents);
                refused("closed", () -> worker.recvTaggedNonBlocking(buffer, null));
                refused("closed", () -> worker.removeAmRecvHandler(1));
                refused("closed", () -> pair.endpoint.flushNonBlocking(null));
                refused("closed", () -> pair.endpoint.unpackRemoteKey(remote.getRemoteKeyBuffer()));
                refused("closed", memory::getRemoteKeyBuffer);
                refused("closed", () -> pair.senderContext.newWorker(new UcpWorkerParams()));
                refused("closed", () -> pair.senderContext.registerMemory(buffer));
                worker.signal();
            }
        }
    }

    @Test
    void progressThrowsWhatCallbacksThrewAndGoesOn() throws Exception {
        try (Pair pair = new Pair()) {
            RuntimeException thrown = new IllegalStateException("from a callback");
            pair.receiver.recvTaggedNonBlocking(pattern(8, 0), onSuccess(() -> {
                throw thrown;
            }));
            UcpRequest next = pair.receiver.recvTaggedNonBlocking(pattern(8, 0), null);
            pair.endpoint.sendTaggedNonBlocking(pattern(8, 0), null);
            pair.endpoint.sendTaggedNonBlocking(pattern(8, 0), null);
            assertSame(thrown, assertThrows(RuntimeException.class, () -> pair.until(() -> false)));
            pair.succeed(next);

            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                throw new StackOverflowError("from a handler");
            });
            UcpRequest send = pair.sendAm(1, pattern(8, 0), UCP_AM_SEND_FLAG_RNDV);
            assertThrows(StackOverflowError.class, () -> pair.until(() -> false));
            pair.until(send::isCompleted);
            assertEquals(STATUS.UCS_ERR_REJECTED, send.getStatus());
        }
    }

    @Test
    void aHandlerMayNotProgress() throws Exception {
        try (Pair pair = new Pair()) {
            List<UcxException> refusals = new ArrayList<>();
            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                refusals.add(assertThrows(UcxException.class, pair.receiver::progress));
                return STATUS.UCS_OK;
            });
            pair.sendAm(1, pattern(8, 0), 0);
            pair.until(() -> !refusals.isEmpty());
            assertTrue(refusals.get(0).getMessage().contains("UCS_INPROGRESS"));
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aCallbackMayCloseEverything(boolean inHandler) throws Exception {
        try (Pair pair = new Pair()) {
            UcpRequest never = pair.receiver.recvTaggedNonBlocking(pattern(8, 0), 9, -1, null);
            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                reply.close();
                pair.receiverContext.close();
                return STATUS.UCS_INPROGRESS;
            });
            pair.receiver.recvTaggedNonBlocking(pattern(8, 0), 0, -1,
                                                onSuccess(pair.receiverContext::close));
            for (int i = 0; i < 3; i++) {
                if (inHandler) {
                    pair.sendAm(1, pattern(8, 0), UCP_AM_SEND_FLAG_REPLY);
                } else {
                    pair.endpoint.sendTaggedNonBlocking(pattern(8, 0), null);
                }
            }
            pair.until(never::isCompleted);
            assertEquals(STATUS.UCS_ERR_CANCELED, never.getStatus());
            assertEquals(0, pair.receiverContext.handle);
        }
    }

    @Test
    void closingRacesWithUse() throws Exception {
        for (int round = 0; round < 20; round++) {
            try (Pair pair = new Pair()) {
                AtomicInteger sent = new AtomicInteger();
                CompletableFuture<UcxException> user = CompletableFuture.supplyAsync(
                    () -> assertThrows(UcxException.class, () -> {
                        ByteBuffer buffer = pattern(64, 0);
                        while (true) {
                            pair.receiver.recvTaggedNonBlocking(buffer, null);
                            pair.endpoint.sendTaggedNonBlocking(buffer, null);
                            pair.sender.progress();
                            pair.receiver.progress();
                            sent.incrementAndGet();
                        }
                    }));
                while (sent.get() < 10 && !user.isDone()) {
                    Thread.yield();
                }
                pair.senderContext.close();
                assertTrue(user.get().getMessage().contains("closed"));
            }
        }
    }
}
