package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.at;
import static org.openucx.jucx.ucp.Pair.pattern;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_EAGER;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_RNDV;

import java.io.IOException;
import java.nio.ByteBuffer;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.laneway.Counters;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

@ExtendWith(GcPressure.class)
class TwoJvmTest {
    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void echoesOverTheChosenTransport(String transport) throws Exception {
        try (EchoProcess child = new EchoProcess(transport, MEMORY_TYPE.UCS_MEMORY_TYPE_HOST);
             UcpContext context = Pair.context(transport)) {
            UcpWorker worker = context.newWorker(new UcpWorkerParams());
            UcpEndpoint endpoint =
                worker.newEndpoint(new UcpEndpointParams().setUcpAddress(child.address));
            long before = Counters.read(transport + ".tx_bytes");
            for (int size : new int[] {1, 1000, 100_000, 5 << 20}) {
                for (long flags : new long[] {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
                    ByteBuffer source = pattern(size, flags);
                    ByteBuffer target = ByteBuffer.allocateDirect(size);
                    EchoProcess.echo(worker, endpoint, at(source), at(target), size, flags);
                    assertEquals(source, target);
                }
            }
            assertTrue(Counters.read(transport + ".tx_bytes") - before > 5 << 20);
            child.finish();
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void aKilledPeerFailsItsEndpointAndRequests(String transport) throws Exception {
        try (EchoProcess child = new EchoProcess(transport, MEMORY_TYPE.UCS_MEMORY_TYPE_HOST);
             UcpContext context = Pair.context(transport)) {
            UcpWorker worker = context.newWorker(new UcpWorkerParams());
            UcpEndpoint endpoint = worker.newEndpoint(new UcpEndpointParams()
                .setUcpAddress(child.address).setPeerErrorHandlingMode()
                .setErrorHandler((failed, status, message) -> {
                    throw new IOException(message);
                }));
            ByteBuffer buffer = pattern(4 << 20, 0);
            EchoProcess.echo(worker, endpoint, at(buffer), at(buffer) + 8, 8, 0);
            UcpRequest unmatched = endpoint.sendTaggedNonBlocking(buffer, null);
            child.process.destroyForcibly();
            assertThrows(IOException.class, () -> Pair.until(() -> false, worker));
            Pair.until(unmatched::isCompleted, worker);
            assertTrue(unmatched.getStatus() < 0);
            endpoint.close();
        }
    }
}
