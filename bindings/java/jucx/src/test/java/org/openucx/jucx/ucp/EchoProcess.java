package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.UcpConstants.UCP_AM_SEND_FLAG_REPLY;

import java.io.BufferedReader;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Base64;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * A second JVM that sends each active message back, through memory of a type that its parent names.
 * It prints its worker's address, and ends when its input does.
 */
final class EchoProcess implements AutoCloseable {
    static final int ECHO = 7;

    final Process process;
    final ByteBuffer address;
    private final BufferedReader output;

    EchoProcess(String transports, int memoryType) throws IOException {
        process = new ProcessBuilder(
            Path.of(System.getProperty("java.home"), "bin", "java").toString(), "-Xcheck:jni",
            "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m", "-Xmn4m",
            "-Djava.io.tmpdir=target", "-cp", System.getProperty("java.class.path"),
            EchoProcess.class.getName(), transports, Integer.toString(memoryType))
            .redirectError(ProcessBuilder.Redirect.INHERIT).start();
        output = process.inputReader();
        String line = output.readLine();
        assertTrue(line != null && line.startsWith("address "), "the child printed: " + line);
        address = ByteBuffer.wrap(Base64.getDecoder().decode(line.substring(8)));
    }

    /** Asserts a clean end. The JVM prints what -Xcheck:jni finds to the output. */
    void finish() throws Exception {
        process.getOutputStream().close();
        assertEquals(List.of(), output.lines().toList());
        assertEquals(0, process.waitFor());
    }

    @Override
    public void close() {
        process.destroyForcibly().onExit().join();
    }

    public static void main(String[] arguments) throws Exception {
        GcPressure.start();
        int memoryType = Integer.parseInt(arguments[1]);
        try (UcpContext context = Pair.context(arguments[0])) {
            UcpWorker worker = context.newWorker(new UcpWorkerParams());
            worker.setAmRecvHandler(ECHO, (header, length, data, reply) -> {
                UcpMemory memory = context.memoryMap(new UcpMemMapParams().allocate()
                    .setMemoryType(memoryType).setLength(data.getLength()));
                assertEquals(memoryType, memory.getMemType());
                data.receive(memory.getAddress(), new UcxCallback() {
                    @Override
                    public void onSuccess(UcpRequest request) {
                        reply.sendAmNonBlocking(ECHO, 0, 0, memory.getAddress(), data.getLength(),
                            0, null, new UcpRequestParams().setMemoryHandle(memory));
                        memory.close();
                    }
                });
                return STATUS.UCS_INPROGRESS;
            });
            ByteBuffer address = Base64.getEncoder().encode(worker.getAddress());
            System.out.println("address " + StandardCharsets.US_ASCII.decode(address));

            AtomicBoolean done = new AtomicBoolean();
            CompletableFuture.runAsync(() -> {
                new Scanner(System.in).hasNextLine();
                done.set(true);
                worker.signal();
            });
            while (!done.get()) {
                if (worker.progress() == 0) {
                    worker.waitForEvents();
                }
            }
        }
    }

    /** Sends a message, and receives the echo at an address. */
    static void echo(UcpWorker worker, UcpEndpoint endpoint, long source, long target, int size,
                     long flags) throws Exception {
        Outcome received = new Outcome();
        worker.setAmRecvHandler(ECHO, (header, length, data, reply) -> {
            assertEquals(size, data.getLength());
            data.receive(target, received);
            return STATUS.UCS_INPROGRESS;
        });
        UcpRequest send = endpoint.sendAmNonBlocking(ECHO, 0, 0, source, size,
                                                     flags | UCP_AM_SEND_FLAG_REPLY, null);
        Pair.until(() -> send.isCompleted() && !received.statuses.isEmpty(), worker);
        assertEquals(STATUS.UCS_OK, send.getStatus());
        assertEquals(List.of(STATUS.UCS_OK), received.statuses);
    }
}
