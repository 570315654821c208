package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_FLAG_PERSISTENT_DATA;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_FLAG_WHOLE_MSG;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_EAGER;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_REPLY;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_RNDV;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

@ExtendWith(GcPressure.class)
class ActiveMessageTest {
    private record Kept(int index, UcpAmData data) {}

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void keepsAThousandMessagesAndTakesThemInRandomOrder(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            List<Kept> kept = new ArrayList<>();
            pair.receiver.setAmRecvHandler(1, (header, headerSize, data, reply) -> {
                kept.add(new Kept(UcxUtils.getByteBufferView(header, headerSize).getInt(), data));
                return STATUS.UCS_INPROGRESS;
            }, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);

            Random random = new Random(8);
            int[] sizes = new int[1000];
            UcpRequest[] sends = new UcpRequest[1000];
            ByteBuffer header = ByteBuffer.allocateDirect(4);
            for (int i = 0; i < 1000; i++) {
                sizes[i] = 1 + random.nextInt(1 << random.nextInt(19));
                ByteBuffer data = pattern(sizes[i], i);
                sends[i] = pair.endpoint.sendAmNonBlocking(
                    1, at(header.putInt(0, i)), 4, at(data), sizes[i],
                    i % 2 == 0 ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV, new Outcome(data));
            }
            pair.until(() -> kept.size() == 1000);
            for (int i = 0; i < 1000; i++) {
                assertEquals(i, kept.get(i).index());
            }

            System.gc();
            Collections.shuffle(kept, random);
            for (Kept message : kept) {
                UcpAmData data = message.data();
                int size = sizes[message.index()];
                ByteBuffer target = ByteBuffer.allocateDirect(size);
                assertEquals(size, data.getLength());
                assertEquals(message.index() % 2 == 0, data.isDataValid());
                assertEquals(data.isDataValid(), data.canPersist());
                if (data.isDataValid() && random.nextBoolean()) {
                    target.put(0, UcxUtils.getByteBufferView(data.getDataAddress(), size), 0, size);
                } else {
                    UcpRequest receive = data.receive(at(target), null);
                    pair.succeed(receive);
                    assertEquals(size, receive.getRecvSize());
                }
                data.close();
                assertEquals(pattern(size, message.index()), target);
            }
            pair.succeed(sends);
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void receivesInsideTheHandlerWhateverThatReturns(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            for (long protocol : new long[] {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
                for (int result : new int[] {STATUS.UCS_OK, STATUS.UCS_INPROGRESS}) {
                    for (int size : new int[] {0, 9, 2 << 20}) {
                        ByteBuffer target = ByteBuffer.allocateDirect(size);
                        Outcome outcome = new Outcome();
                        pair.receiver.setAmRecvHandler(65535, (header, length, data, reply) -> {
                            pair.receiver.recvAmDataNonBlocking(data.getDataHandle(), at(target),
                                size, outcome, MEMORY_TYPE.UCS_MEMORY_TYPE_HOST);
                            return result;
                        });
                        pair.succeed(pair.sendAm(65535, pattern(size, 1), protocol));
                        pair.until(() -> !outcome.statuses.isEmpty());
                        assertEquals(List.of(STATUS.UCS_OK), outcome.statuses);
                        assertEquals(pattern(size, 1), target);
                    }
                }
            }
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void repliesAfterTheHandler(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            List<UcpEndpoint> replies = new ArrayList<>();
            List<UcpEndpoint> answers = new ArrayList<>();
            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                replies.add(reply);
                return STATUS.UCS_OK;
            });
            pair.sender.setAmRecvHandler(2, (header, length, data, reply) -> {
                answers.add(reply);
                return STATUS.UCS_OK;
            });
            pair.sendAm(1, pattern(1, 0), 0);
            pair.sendAm(1, pattern(1, 0), UCP_AM_SEND_FLAG_REPLY);
            pair.sendAm(1, pattern(1, 0), UCP_AM_SEND_FLAG_REPLY);
            pair.until(() -> replies.size() == 3);
            assertNull(replies.get(0));
            assertSame(replies.get(1), replies.get(2));

            replies.get(1).sendAmNonBlocking(2, 0, 0, 0, 0, UCP_AM_SEND_FLAG_REPLY, null);
            pair.until(() -> answers.size() == 1);
            assertSame(pair.endpoint, answers.get(0));

            // The sender's end must leave the reply endpoint safe to use.
            pair.sender.close();
            ByteBuffer data = pattern(1 << 20, 0);
            for (int attempt = 0; attempt < 2; attempt++) {
                UcpRequest late = replies.get(1).sendAmNonBlocking(
                    2, 0, 0, at(data), 1 << 20, UCP_AM_SEND_FLAG_RNDV, new Outcome(data));
                Pair.until(late::isCompleted, pair.receiver);
                assertTrue(late.getStatus() < 0);
            }
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aReplyEndpointThatIsTakenOverClosesWithItsSuccessor(boolean closeReply) throws Exception {
        try (Pair pair = new Pair()) {
            List<UcpEndpoint> replies = new ArrayList<>();
            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                replies.add(reply);
                return STATUS.UCS_OK;
            });
            pair.sendAm(1, pattern(1, 0), UCP_AM_SEND_FLAG_REPLY);
            pair.until(() -> !replies.isEmpty());
            UcpEndpoint own = pair.receiver.newEndpoint(
                new UcpEndpointParams().setUcpAddress(pair.sender.getAddress()));
            assertEquals(replies.get(0).getNativeId(), own.getNativeId());

            pair.succeed((closeReply ? replies.get(0) : own).closeNonBlockingFlush());
            for (UcpEndpoint endpoint : List.of(own, replies.get(0))) {
                assertThrows(UcxException.class, () -> endpoint.flushNonBlocking(null));
                endpoint.close();
            }
        }
    }

    @Test
    void theHandlersResultEndsARendezvous() throws Exception {
        try (Pair pair = new Pair()) {
            List<UcpAmData> seen = new ArrayList<>();
            for (int result : new int[] {STATUS.UCS_OK, STATUS.UCS_ERR_NO_MEMORY}) {
                pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                    seen.add(data);
                    return result;
                });
                UcpRequest send = pair.sendAm(1, pattern(100, 0), UCP_AM_SEND_FLAG_RNDV);
                pair.until(send::isCompleted);
                assertEquals(result, send.getStatus());
            }
            ByteBuffer target = ByteBuffer.allocateDirect(100);
            assertThrows(UcxException.class, () -> seen.get(0).receive(at(target), null));
        }
    }

    @Test
    void keptDataIsReleasedOnce() throws Exception {
        try (Pair pair = new Pair()) {
            List<UcpAmData> kept = new ArrayList<>();
            pair.receiver.setAmRecvHandler(1, (header, length, data, reply) -> {
                kept.add(data);
                return STATUS.UCS_INPROGRESS;
            });
            UcpRequest rendezvous = pair.sendAm(1, pattern(100, 0), UCP_AM_SEND_FLAG_RNDV);
            pair.sendAm(1, pattern(100, 0), UCP_AM_SEND_FLAG_EAGER);
            pair.sendAm(1, pattern(0, 0), UCP_AM_SEND_FLAG_EAGER);
            pair.sendAm(1, pattern(0, 0), UCP_AM_SEND_FLAG_EAGER);
            pair.until(() -> kept.size() == 4);

            ByteBuffer small = ByteBuffer.allocateDirect(99);
            assertThrows(UcxException.class, kept.get(0)::getDataAddress);
            assertThrows(UcxException.class, () -> pair.receiver.recvAmDataNonBlocking(
                kept.get(0).getDataHandle(), at(small), 99, null, null));
            assertFalse(rendezvous.isCompleted());
            for (UcpAmData data : kept.subList(0, 3)) {
                pair.receiver.amDataRelease(data.getDataHandle());
                assertThrows(UcxException.class, data::getDataAddress);
                pair.receiver.amDataRelease(data.getDataHandle());
                data.close();
            }
            pair.succeed(rendezvous);
            pair.receiver.close();
            assertThrows(UcxException.class, kept.get(3)::getDataAddress);
            kept.get(3).close();
        }
    }

    @Test
    void takesTheLongestHeaderAndForgetsARemovedHandler() throws Exception {
        try (Pair pair = new Pair()) {
            int size = (int) pair.sender.getMaxAmHeaderSize();
            List<Integer> ids = new ArrayList<>();
            for (int id : new int[] {1, 2}) {
                pair.receiver.setAmRecvHandler(id, (header, length, data, reply) -> {
                    assertEquals(pattern(size, 5), UcxUtils.getByteBufferView(header, length));
                    ids.add(id);
                    return STATUS.UCS_OK;
                });
            }
            pair.receiver.removeAmRecvHandler(1);
            ByteBuffer header = pattern(size, 5);
            for (int id : new int[] {1, 2}) {
                pair.endpoint.sendAmNonBlocking(id, at(header), size, 0, 0, 0, new Outcome(header));
            }
            pair.until(() -> !ids.isEmpty());
            assertEquals(List.of(2), ids);
        }
    }
}
