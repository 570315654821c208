package org.laneway.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Map;
import java.util.Optional;
import org.apache.spark.SparkConf;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class SettingsTest {
    private static final String SPARK_3 = "3.5.10";
    private static final String SPARK_4 = "4.0.0";

    private final SparkConf conf = new SparkConf(false);

    private Settings settings() {
        return new Settings(conf, "0");
    }

    @ParameterizedTest
    @CsvSource({"1,1", "4,1", "5,2", "16,4", "32,8", "192,8"})
    void largerExecutorsGetMoreThreads(String cores, int threads) {
        conf.set("spark.executor.cores", cores);
        assertEquals(threads, settings().threads);
        conf.set(Settings.THREADS, "3");
        assertEquals(3, settings().threads);
    }

    @ParameterizedTest
    @CsvSource({"3,3000", "' 3 ',3000", "3s,3000", "250ms,250", "1min,60000"})
    void readsTimesAsSparksNetworkSettingsAre(String text, long millis) {
        conf.set(Settings.CONNECT_WAIT, text);
        assertEquals(millis, settings().connectWaitMillis);
    }

    @ParameterizedTest
    @CsvSource({Settings.THREADS + ",0", Settings.THREADS + ",65", Settings.THREADS + ",many",
                Settings.CONNECT_WAIT + ",0", Settings.CONNECT_WAIT + ",soon",
                Settings.SILENCE_TIMEOUT + ",-1s"})
    void namesASettingThatMakesNoSense(String key, String value) {
        conf.set(key, value);
        assertTrue(assertThrows(IllegalArgumentException.class, this::settings).getMessage()
            .contains(key));
    }

    @Test
    void runsBesideTheShuffleServiceAndEncryptsOnlyWhenAsked() {
        conf.set("spark.shuffle.service.enabled", "true").set("spark.authenticate", "true");
        assertEquals(Optional.empty(), Settings.findObstacle(conf, SPARK_3));
        assertEquals(Map.of(), settings().library);
    }

    @ParameterizedTest
    @ValueSource(strings = {"spark.network.crypto.enabled",
                            "spark.authenticate.enableSaslEncryption"})
    void encryptsOnlyIfSparkProtectsTheKeys(String key) {
        conf.set(key, "true");
        assertTrue(Settings.findObstacle(conf, SPARK_4).orElseThrow()
            .startsWith(key + " needs spark.authenticate"));
        conf.set("spark.authenticate", "true");
        assertEquals(Optional.empty(), Settings.findObstacle(conf, SPARK_3));
        assertEquals(Map.of("ENCRYPT", "y"), settings().library);
    }

    @Test
    void onlySpark4ProtectsTheKeysWithSsl() {
        conf.set("spark.ssl.rpc.enabled", "true");
        assertTrue(Settings.findObstacle(conf, SPARK_3).orElseThrow().contains("needs Spark 4"));
        assertEquals(Optional.empty(), Settings.findObstacle(conf, SPARK_4));
        assertEquals(Map.of("ENCRYPT", "y"), settings().library);
    }
}
