package org.laneway.spark;

import com.codahale.metrics.Gauge;
import com.codahale.metrics.MetricRegistry;
import java.util.Locale;
import org.apache.spark.metrics.source.Source;
import org.laneway.Counters;

/** An executor's figures, for whatever sinks Spark's metrics system has. */
final class MetricsSource implements Source {
    private static final String[] COUNTERS = {
        "shm.tx_bytes", "shm.rx_bytes", "shm.file_bytes", "cma.bytes", "mapped.bytes",
        "tcp.tx_bytes", "tcp.rx_bytes", "tcp.encrypted_tx_bytes", "tcp.encrypted_rx_bytes",
        "tcp.authentication_failures", "rc_verbs.tx_bytes", "rc_verbs.rx_bytes", "rdma.bytes",
        "links.opened", "links.failed", "failovers", "resent.bytes", "striped.bytes"};

    private final MetricRegistry registry = new MetricRegistry();

    /** Without a running transport, the library may not be there to read counters from. */
    MetricsSource(boolean isRunning) {
        registry.register("running", (Gauge<Integer>) () -> isRunning ? 1 : 0);
        for (ShuffleStatistics figure : ShuffleStatistics.values()) {
            registry.register(figure.name().toLowerCase(Locale.ROOT), (Gauge<Long>) figure::get);
        }
        for (String name : COUNTERS) {
            registry.register(name, (Gauge<Long>) () -> isRunning ? Counters.read(name) : 0);
        }
    }

    @Override
    public String sourceName() {
        return "laneway";
    }

    @Override
    public MetricRegistry metricRegistry() {
        return registry;
    }
}
