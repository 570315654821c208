package org.laneway.spark;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.network.TransportContext;
import org.apache.spark.network.shuffle.ExternalBlockHandler;
import org.apache.spark.network.shuffle.RemoteBlockPushResolver;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.apache.spark.storage.BlockManagerId;
import scala.Option;
import scala.collection.immutable.Nil$;

/**
 * Spark's shuffle service with its merger of pushed blocks, put together as under YARN. The
 * service of a standalone worker cannot merge.
 */
public final class MergingService {
    private static final int PORT = 7337;

    private MergingService() {}

    public static void main(String[] unused) throws Exception {
        TransportConf conf = new TransportConf("shuffle", new MapConfigProvider(Map.of()));
        var handler = new ExternalBlockHandler(conf, null, new RemoteBlockPushResolver(conf, null));
        try (TransportContext context = new TransportContext(conf, handler)) {
            context.createServer(PORT, List.of());
            Thread.currentThread().join();
        }
    }

    /** By reflection, since Scala 2.12 and 2.13 disagree on the type of a sequence. */
    static void setAsMergers(Object dependency, String... hosts) throws Exception {
        scala.collection.immutable.List<?> mergers = Nil$.MODULE$;
        for (String host : hosts) {
            mergers = mergers.$colon$colon(
                BlockManagerId.apply("shuffle-push-merger", host, PORT, Option.empty()));
        }
        Arrays.stream(ShuffleDependency.class.getMethods())
            .filter(method -> method.getName().equals("setMergerLocs")).findAny().orElseThrow()
            .invoke(dependency, mergers);
    }
}
