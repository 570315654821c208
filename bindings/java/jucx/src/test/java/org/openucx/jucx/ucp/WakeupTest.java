package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.openucx.jucx.ucp.Pair.pattern;

import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

@ExtendWith(GcPressure.class)
class WakeupTest {
    private static void sleepUntilDone(UcpWorker worker, UcpRequest request) throws Exception {
        while (!request.isCompleted()) {
            if (worker.progress() == 0) {
                worker.waitForEvents();
            }
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void sleepsWithoutCpuUntilAMessageComes(String transport) throws Exception {
        ExecutorService thread = Executors.newSingleThreadExecutor();
        try (Pair pair = new Pair(transport)) {
            ByteBuffer target = ByteBuffer.allocateDirect(8);
            UcpRequest receive = pair.receiver.recvTaggedNonBlocking(target, null);
            Future<Long> cpuNanos = thread.submit(() -> {
                long start = ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime();
                sleepUntilDone(pair.receiver, receive);
                return ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() - start;
            });
            Thread.sleep(500);
            pair.endpoint.sendTaggedNonBlocking(pattern(8, 1), null);
            Pair.until(cpuNanos::isDone, pair.sender);
            assertTrue(cpuNanos.get() < 50_000_000, cpuNanos.get() + " ns");
            assertEquals(pattern(8, 1), target);
        } finally {
            thread.shutdown();
        }
    }

    @Test
    void aSignalEndsOrPreventsASleep() throws Exception {
        try (Pair pair = new Pair()) {
            UcpWorker worker = pair.receiverContext.newWorker(
                new UcpWorkerParams().requestWakeupRX().requestWakeupTX().setCpu(0));
            assertTrue(worker.getEventFD() >= 0);
            worker.signal();
            assertEquals(STATUS.UCS_ERR_BUSY,
                         assertThrows(UcxException.class, worker::arm).getStatus());
            worker.progress();
            CompletableFuture<Void> sleep = CompletableFuture.runAsync(worker::waitForEvents);
            Thread.sleep(100);
            assertFalse(sleep.isDone());
            worker.signal();
            sleep.get(30, TimeUnit.SECONDS);
        }
    }

    @Test
    void closingWakesASleeper() throws Exception {
        try (Pair pair = new Pair()) {
            UcpRequest never = pair.receiver.recvTaggedNonBlocking(pattern(8, 0), null);
            Thread sleeper = new Thread(() -> assertThrows(UcxException.class, () -> {
                while (true) {
                    pair.receiver.progress();
                    pair.receiver.waitForEvents();
                }
            }));
            sleeper.start();
            Thread.sleep(100);
            pair.receiverContext.close();
            sleeper.join(30_000);
            assertFalse(sleeper.isAlive());
            assertEquals(STATUS.UCS_ERR_CANCELED, never.getStatus());
        }
    }
}
