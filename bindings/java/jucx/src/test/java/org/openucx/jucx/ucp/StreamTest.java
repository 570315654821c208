package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;
import static org.openucx.jucx.ucp.UcpConstants.UCP_STREAM_RECV_FLAG_WAITALL;

import java.nio.ByteBuffer;
import java.util.List;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

@ExtendWith(GcPressure.class)
class StreamTest {
    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void keepsBytesButNotBoundaries(String transport) throws Exception {
        try (Pair pair = new Pair(transport)) {
            UcpEndpoint back = pair.receiver.newEndpoint(
                new UcpEndpointParams().setUcpAddress(pair.sender.getAddress()));
            ByteBuffer source = pattern(500_010, 1);
            ByteBuffer target = ByteBuffer.allocateDirect(500_100);
            UcpRequest head = back.recvStreamNonBlocking(
                target.slice(0, 100), UCP_STREAM_RECV_FLAG_WAITALL, null);
            UcpRequest middle = back.recvStreamNonBlocking(
                new long[] {at(target) + 100, at(target) + 300}, new long[] {200, 499_700},
                UCP_STREAM_RECV_FLAG_WAITALL, null);
            pair.succeed(
                pair.endpoint.sendStreamNonBlocking(source.slice(0, 3), null),
                pair.endpoint.sendStreamNonBlocking(new long[] {at(source) + 3, at(source) + 50},
                                                    new long[] {47, 499_950}, null),
                pair.endpoint.sendStreamNonBlocking(at(source) + 500_000, 10, null), head, middle);
            UcpRequest tail = back.recvStreamNonBlocking(at(target) + 500_000, 100, 0, null);
            pair.succeed(tail);
            assertEquals(List.of(100L, 499_900L, 10L),
                         List.of(head.getRecvSize(), middle.getRecvSize(), tail.getRecvSize()));
            assertEquals(source, target.limit(500_010));
        }
    }
}
