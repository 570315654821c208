package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

@ExtendWith(GcPressure.class)
class TagTest {
    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void deliversEverySizeWhetherExpectedOrNot(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            for (int size : new int[] {0, 1, 8, 4096, 70_001, 3 << 20}) {
                for (boolean expected : new boolean[] {true, false}) {
                    ByteBuffer target = ByteBuffer.allocateDirect(size + 5);
                    Outcome sent = new Outcome();
                    Outcome received = new Outcome();
                    UcpRequest send =
                        pair.endpoint.sendTaggedNonBlocking(pattern(size, size), 0xab12, sent);
                    if (!expected) {
                        pair.until(() -> pair.receiver.tagProbeNonBlocking(0, 0, false) != null);
                    }
                    UcpRequest receive =
                        pair.receiver.recvTaggedNonBlocking(target, 0x12, 0xff, received);
                    pair.succeed(send, receive);
                    assertEquals(size, receive.getRecvSize());
                    assertEquals(0xab12, receive.getSenderTag());
                    assertEquals(pattern(size, size), target.limit(size));
                    assertEquals(List.of(STATUS.UCS_OK), sent.statuses);
                    assertEquals(List.of(STATUS.UCS_OK), received.statuses);
                    assertNull(receive.getNativeId());
                }
            }
        }
    }

    @Test
    void usesOnlyTheRemainingBytes() throws Exception {
        try (Pair pair = new Pair()) {
            ByteBuffer source = pattern(100, 1).position(10).limit(30);
            ByteBuffer target = ByteBuffer.allocateDirect(50).position(30);
            pair.succeed(pair.receiver.recvTaggedNonBlocking(target, null),
                         pair.endpoint.sendTaggedNonBlocking(source.asReadOnlyBuffer(), null));
            assertEquals(source, target);
            assertEquals(ByteBuffer.allocate(30), target.flip());
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void gathersAndScatters(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            ByteBuffer source = pattern(300_000, 2);
            ByteBuffer target = ByteBuffer.allocateDirect(300_000);
            pair.succeed(
                pair.receiver.recvTaggedNonBlocking(new long[] {at(target), at(target) + 7},
                                                    new long[] {7, 299_993}, 0, 0, null),
                pair.endpoint.sendTaggedNonBlocking(new long[] {at(source) + 1000, 0, at(source)},
                                                    new long[] {299_000, 0, 1000}, 0, null));
            assertEquals(source.slice(1000, 299_000), target.slice(0, 299_000));
            assertEquals(source.slice(0, 1000), target.slice(299_000, 1000));
        }
    }

    @Test
    void receivesAProbedMessageOnce() throws Exception {
        try (Pair pair = new Pair()) {
            UcpWorker receiver = pair.receiver;
            ByteBuffer target = ByteBuffer.allocateDirect(200_000);
            assertNull(receiver.tagProbeNonBlocking(5, -1, true));
            UcpRequest send = pair.endpoint.sendTaggedNonBlocking(pattern(200_000, 3), 5, null);
            pair.until(() -> receiver.tagProbeNonBlocking(5, -1, false) != null);

            UcpTagMessage seen = receiver.tagProbeNonBlocking(5, -1, false);
            assertThrows(UcxException.class,
                         () -> receiver.recvTaggedMessageNonBlocking(target, seen, null));
            UcpTagMessage message = receiver.tagProbeNonBlocking(5, -1, true);
            assertEquals(200_000, message.getRecvLength());
            assertEquals(5, message.getSenderTag());
            assertNull(receiver.tagProbeNonBlocking(5, -1, false));
            assertThrows(UcxException.class,
                         () -> pair.sender.recvTaggedMessageNonBlocking(target, message, null));

            pair.succeed(receiver.recvTaggedMessageNonBlocking(target, message, null), send);
            assertEquals(pattern(200_000, 3), target);
            assertThrows(UcxException.class,
                         () -> receiver.recvTaggedMessageNonBlocking(target, message, null));
        }
    }

    @Test
    void reportsTruncation() throws Exception {
        try (Pair pair = new Pair()) {
            Outcome outcome = new Outcome();
            UcpRequest receive =
                pair.receiver.recvTaggedNonBlocking(ByteBuffer.allocateDirect(4), outcome);
            pair.succeed(pair.endpoint.sendTaggedNonBlocking(pattern(64, 4), null));
            pair.until(receive::isCompleted);
            assertEquals(List.of(STATUS.UCS_ERR_MESSAGE_TRUNCATED), outcome.statuses);
            assertEquals(64, receive.getRecvSize());
        }
    }

    @Test
    void cancelsAnUnmatchedReceive() throws Exception {
        try (Pair pair = new Pair()) {
            Outcome outcome = new Outcome();
            UcpRequest receive =
                pair.receiver.recvTaggedNonBlocking(ByteBuffer.allocateDirect(4), outcome);
            assertEquals(STATUS.UCS_INPROGRESS, receive.getStatus());
            assertThrows(UcxException.class, () -> pair.sender.cancelRequest(receive));
            pair.receiver.cancelRequest(receive);
            pair.receiver.cancelRequest(receive);
            pair.receiver.progressRequest(receive);
            assertEquals(List.of(STATUS.UCS_ERR_CANCELED), outcome.statuses);
        }
    }

    @Test
    void threadsShareAWorker() throws Exception {
        ExecutorService threads = Executors.newFixedThreadPool(4);
        try (Pair pair = new Pair()) {
            List<Future<?>> results = new ArrayList<>();
            for (int thread = 0; thread < 4; thread++) {
                long tag = thread;
                results.add(threads.submit(() -> {
                    ByteBuffer source = ByteBuffer.allocateDirect(8);
                    ByteBuffer target = ByteBuffer.allocateDirect(8);
                    for (long value = tag; value < 4000; value += 4) {
                        source.putLong(0, value);
                        pair.succeed(pair.receiver.recvTaggedNonBlocking(target, tag, -1, null),
                                     pair.endpoint.sendTaggedNonBlocking(source, tag, null));
                        assertEquals(value, target.getLong(0));
                    }
                    return null;
                }));
            }
            for (Future<?> result : results) {
                result.get();
            }
        } finally {
            threads.shutdown();
        }
    }
}
