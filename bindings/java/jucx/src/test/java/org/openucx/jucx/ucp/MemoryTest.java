package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.pattern;

import java.nio.ByteBuffer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

@ExtendWith(GcPressure.class)
class MemoryTest {
    private static final int SIZE = 1 << 20;

    @ParameterizedTest
    @CsvSource({"shm,true", "shm,false", "tcp,true", "tcp,false"})
    void putsAndGets(String transport, boolean allocate) throws Exception {
        try (Pair pair = new Pair(transport)) {
            UcpMemory memory = allocate
                ? pair.receiverContext.memoryMap(new UcpMemMapParams().allocate().setLength(SIZE))
                : pair.receiverContext.registerMemory(ByteBuffer.allocateDirect(SIZE));
            assertEquals(MEMORY_TYPE.UCS_MEMORY_TYPE_HOST, memory.getMemType());
            assertTrue(memory.getLength() >= SIZE);
            long remote = memory.getAddress();
            UcpEndpoint endpoint = pair.endpoint;
            UcpRemoteKey key = endpoint.unpackRemoteKey(memory.getRemoteKeyBuffer());

            pair.succeed(endpoint.putNonBlocking(pattern(SIZE, 1), remote, key, null),
                         endpoint.flushNonBlocking(null));
            assertEquals(pattern(SIZE, 1), UcxUtils.getByteBufferView(remote, SIZE));
            ByteBuffer target = ByteBuffer.allocateDirect(100);
            pair.succeed(endpoint.getNonBlocking(remote + 33, key, target, null));
            assertEquals(pattern(SIZE, 1).slice(33, 100), target);

            endpoint.putNonBlockingImplicit(pattern(SIZE, 2), remote, key);
            pair.succeed(pair.sender.flushNonBlocking(null));
            ByteBuffer whole = ByteBuffer.allocateDirect(SIZE);
            endpoint.getNonBlockingImplicit(remote, key, whole);
            key.close();
            pair.succeed(endpoint.flushNonBlocking(null));
            assertEquals(pattern(SIZE, 2), whole);
            assertThrows(UcxException.class,
                         () -> endpoint.getNonBlocking(remote, key, target, null));
        }
    }

    @Test
    void closedMemoryLastsWhileAnOperationNamesIt() throws Exception {
        try (Pair pair = new Pair()) {
            UcpMemory memory =
                pair.senderContext.memoryMap(new UcpMemMapParams().allocate().setLength(SIZE));
            long address = memory.getAddress();
            UcxUtils.getByteBufferView(address, SIZE).put(pattern(SIZE, 3));
            UcpRequestParams params = new UcpRequestParams().setMemoryHandle(memory);
            assertThrows(UcxException.class, () -> pair.endpoint.sendTaggedNonBlocking(
                address + 1, memory.getLength(), 0, null, params));
            UcpRequest send = pair.endpoint.sendTaggedNonBlocking(address, SIZE, 0, null, params);
            memory.close();

            ByteBuffer target = ByteBuffer.allocateDirect(SIZE);
            pair.succeed(pair.receiver.recvTaggedNonBlocking(target, null), send);
            assertEquals(pattern(SIZE, 3), target);
            assertThrows(UcxException.class, memory::getAddress);
            assertThrows(UcxException.class,
                         () -> pair.endpoint.sendTaggedNonBlocking(address, 1, 0, null, params));
        }
    }

    @Test
    void refusesKeysThatAreCutShortOrAnotherEndpoints() {
        try (Pair pair = new Pair()) {
            UcpMemory memory = pair.receiverContext.registerMemory(ByteBuffer.allocateDirect(8));
            assertThrows(UcxException.class,
                         () -> pair.endpoint.unpackRemoteKey(memory.getRemoteKeyBuffer().limit(9)));
            UcpRemoteKey key = pair.endpoint.unpackRemoteKey(memory.getRemoteKeyBuffer());
            UcpEndpoint other = pair.sender.newEndpoint(
                new UcpEndpointParams().setUcpAddress(pair.receiver.getAddress()));
            assertThrows(UcxException.class,
                         () -> other.putNonBlocking(pattern(8, 0), memory.getAddress(), key, null));
        }
    }

    @Test
    void importsExportedMemory() {
        UcpParams params = new UcpParams().requestRmaFeature().requestExportedMemFeature()
            .setConfig("NET_DEVICES", "lo");
        try (UcpContext owner = new UcpContext(params); UcpContext user = new UcpContext(params)) {
            UcpMemory memory = owner.memoryMap(new UcpMemMapParams().allocate().setLength(SIZE));
            UcpMemory imported = user.importMemory(memory.getExportedMkeyBuffer());
            assertEquals(memory.getLength(), imported.getLength());
            assertTrue(MEMORY_TYPE.isMemTypeSupported(user.getMemoryTypesMask(),
                                                      imported.getMemType()));
        }
    }
}
