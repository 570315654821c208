package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_EAGER;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_RNDV;

import java.nio.ByteBuffer;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

/** Runs on a GPU, or on a double under contrib/with-gpu-double, which the suite uses. */
@ExtendWith(GcPressure.class)
class DeviceTest {
    private static final int[] SIZES = {8, 10_000, 3 << 20};

    /** The type that -Dlaneway.test.device names, such as CUDA. It then has to work. */
    private static int deviceType() throws ReflectiveOperationException {
        String name = System.getProperty("laneway.test.device");
        assumeTrue(name != null, "no GPU was named, as in -Dlaneway.test.device=CUDA");
        return MEMORY_TYPE.class.getField("UCS_MEMORY_TYPE_" + name).getInt(null);
    }

    private static UcpMemory allocate(UcpContext context, int type, int size) {
        UcpMemory memory =
            context.memoryMap(new UcpMemMapParams().allocate().setMemoryType(type).setLength(size));
        assertEquals(type, memory.getMemType());
        assertTrue(MEMORY_TYPE.isMemTypeSupported(context.getMemoryTypesMask(), type));
        return memory;
    }

    @ParameterizedTest
    @ValueSource(strings = {"^tcp", "^shm"})
    void passesDataThroughDeviceBuffers(String transports) throws Exception {
        int type = deviceType();
        try (Pair pair = new Pair(transports)) {
            UcpEndpoint back = pair.receiver.newEndpoint(
                new UcpEndpointParams().setUcpAddress(pair.sender.getAddress()));
            for (int size : SIZES) {
                UcpMemory here = allocate(pair.senderContext, type, size);
                UcpMemory there = allocate(pair.receiverContext, type, size);
                UcpMemory again = allocate(pair.receiverContext, type, size);
                UcpRemoteKey thereKey = pair.endpoint.unpackRemoteKey(there.getRemoteKeyBuffer());
                UcpRemoteKey againKey = pair.endpoint.unpackRemoteKey(again.getRemoteKeyBuffer());
                ByteBuffer target = ByteBuffer.allocateDirect(size);

                // Host to device by put, device to device twice by tag, and home by get.
                pair.succeed(pair.endpoint.putNonBlocking(pattern(size, 1), there.getAddress(),
                                                          thereKey, null),
                             pair.endpoint.flushNonBlocking(null));
                pair.succeed(back.sendTaggedNonBlocking(there.getAddress(), size, 0, null, type),
                             pair.sender.recvTaggedNonBlocking(here.getAddress(), size, 0, 0, null,
                                                               type));
                pair.succeed(pair.endpoint.sendTaggedNonBlocking(here.getAddress(), size, 0, null),
                             pair.receiver.recvTaggedNonBlocking(again.getAddress(), size, 0, 0,
                                                                 null));
                pair.succeed(pair.endpoint.getNonBlocking(again.getAddress(), againKey, target,
                                                          null));
                assertEquals(pattern(size, 1), target);
            }
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"^tcp", "^shm"})
    void anotherJvmReceivesIntoDeviceMemoryChosenBySize(String transports) throws Exception {
        int type = deviceType();
        try (EchoProcess child = new EchoProcess(transports, type);
             UcpContext context = Pair.context(transports)) {
            UcpWorker worker = context.newWorker(new UcpWorkerParams());
            UcpEndpoint endpoint =
                worker.newEndpoint(new UcpEndpointParams().setUcpAddress(child.address));
            for (int size : SIZES) {
                for (long flags : new long[] {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
                    ByteBuffer source = pattern(size, flags);
                    ByteBuffer target = ByteBuffer.allocateDirect(size);
                    long device = allocate(context, type, size).getAddress();
                    EchoProcess.echo(worker, endpoint, at(source), device, size, flags);
                    EchoProcess.echo(worker, endpoint, device, at(target), size, flags);
                    assertEquals(source, target);
                }
            }
            child.finish();
        }
    }
}
