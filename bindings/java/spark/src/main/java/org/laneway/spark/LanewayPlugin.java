package org.laneway.spark;

import java.util.Collections;
import java.util.Map;
import org.apache.spark.SparkContext;
import org.apache.spark.api.plugin.DriverPlugin;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.api.plugin.SparkPlugin;

/**
 * The same shuffle as {@link LanewayShuffleManager}, as a value for {@code spark.plugins}. Spark
 * 3.5's executors make their shuffle manager before they load {@code --jars}, but their plug-ins
 * after.
 */
public final class LanewayPlugin implements SparkPlugin {
    public LanewayPlugin() {}

    @Override
    public DriverPlugin driverPlugin() {
        return new DriverPlugin() {
            @Override
            public Map<String, String> init(SparkContext spark, PluginContext context) {
                Installation.start();
                return Collections.emptyMap();
            }

            @Override
            public void shutdown() {
                Installation.stop();
            }
        };
    }

    @Override
    public ExecutorPlugin executorPlugin() {
        return new ExecutorPlugin() {
            @Override
            public void init(PluginContext context, Map<String, String> extraConf) {
                Installation.start();
            }

            @Override
            public void shutdown() {
                Installation.stop();
            }
        };
    }
}
