package org.laneway.spark;

import java.lang.reflect.Field;
import java.util.Arrays;
import java.util.Optional;
import java.util.stream.Collectors;
import org.apache.spark.SparkEnv;
import org.apache.spark.package$;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Puts Laneway into the running Spark, of which a JVM has one at a time.
 *
 * <p>Spark's reader asks the block manager for the client that fetches remote blocks, and offers no
 * way to give it another. So that one field is replaced by reflection. In return, all else stays
 * Spark's own code, in every version: limits on bytes in flight, ranges, metrics, checksums, and
 * the handling of fetch failures.
 */
final class Installation {
    private static final Logger LOG = LoggerFactory.getLogger(Installation.class);

    private static SparkEnv startedFor;
    private static volatile Transport transport;

    private Installation() {}

    static synchronized void start() {
        SparkEnv env = SparkEnv.get();
        if (env == startedFor) {
            return;
        }
        startedFor = env;
        boolean isDriver = env.executorId().equals("driver");
        try {
            Optional<String> obstacle =
                Settings.findObstacle(env.conf(), package$.MODULE$.SPARK_VERSION());
            if (obstacle.isPresent()) {
                LOG.warn("Laneway is off, and Spark's own transport carries the shuffle: {}",
                         obstacle.get());
            } else if (isDriver) {
                AddressBook.serve(env.rpcEnv());
            } else {
                startExecutor(env);
            }
        } catch (Exception | LinkageError e) {
            stop();
            LOG.warn("Laneway could not start, so Spark's own transport carries the shuffle", e);
        }
        if (!isDriver) {
            env.metricsSystem().registerSource(new MetricsSource(transport != null));
        }
    }

    static synchronized void stop() {
        if (transport != null) {
            transport.close();
            transport = null;
            LOG.info("Laneway has stopped: {}", Arrays.stream(ShuffleStatistics.values())
                .map(figure -> figure + "=" + figure.get()).collect(Collectors.joining(", ")));
        }
    }

    static void freeIdleBuffers() {
        Transport running = transport;
        if (running != null) {
            running.pool.freeIdle();
        }
    }

    private static void startExecutor(SparkEnv env) throws ReflectiveOperationException {
        Settings settings = new Settings(env.conf(), env.executorId());
        BlockManager blocks = env.blockManager();
        Field client = BlockManager.class.getDeclaredField("blockStoreClient");
        client.setAccessible(true);

        Transport started =
            new Transport(settings, name -> blocks.getLocalBlockData(BlockId.apply(name)));
        transport = started;
        AddressBook addresses = new AddressBook(env);
        client.set(blocks, new LanewayClient(started, addresses::find, blocks.blockStoreClient()));
        LOG.info("Laneway carries the shuffle of executor {}, on {} threads{}", env.executorId(),
                 2 * settings.threads,
                 settings.library.containsKey("ENCRYPT") ? ", encrypted" : "");

        Thread publisher = Threads.daemons("laneway-publish")
            .newThread(() -> addresses.publish(started.address, () -> transport == started));
        publisher.start();
        try {
            // Peers should find the address by the time that they learn of this one's output.
            publisher.join(settings.connectWaitMillis);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }
}
