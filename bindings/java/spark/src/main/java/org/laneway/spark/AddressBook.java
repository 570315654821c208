package org.laneway.spark;

import java.io.IOException;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;
import org.apache.spark.SparkEnv;
import org.apache.spark.rpc.RpcAddress;
import org.apache.spark.rpc.RpcCallContext;
import org.apache.spark.rpc.RpcEndpoint;
import org.apache.spark.rpc.RpcEndpointRef;
import org.apache.spark.rpc.RpcEnv;
import org.apache.spark.util.RpcUtils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import scala.PartialFunction;
import scala.reflect.ClassTag$;
import scala.runtime.AbstractPartialFunction;
import scala.runtime.BoxedUnit;

/**
 * The executors' worker addresses, kept at the driver. An address holds the secret that its worker
 * demands and the key that it encrypts with. Both are as safe as Spark's own messages, by which
 * they travel.
 *
 * <p>Spark reads these messages without the application's jars, so they hold only the JDK's types:
 * an executor's id asks for its address, and an id with an address publishes that.
 */
final class AddressBook {
    /** The number is the version of the whole protocol, so two versions never meet. */
    private static final String NAME = "LanewayAddressBook3";
    private static final Logger LOG = LoggerFactory.getLogger(AddressBook.class);
    private static final long FIRST_PAUSE_SECONDS = 1;
    private static final long LONGEST_PAUSE_SECONDS = 60;

    private final SparkEnv env;
    /** Null until the driver has first answered. */
    private volatile RpcEndpointRef driver;

    AddressBook(SparkEnv env) {
        this.env = env;
    }

    /** The driver's side, which lasts as long as its environment. */
    static void serve(RpcEnv rpcEnv) {
        rpcEnv.setupEndpoint(NAME, new Directory(rpcEnv));
    }

    /** Tries until the driver has the address, or it is no longer wanted. */
    void publish(ExecutorAddress address, BooleanSupplier isWanted) {
        long pause = FIRST_PAUSE_SECONDS;
        while (isWanted.getAsBoolean()) {
            try {
                ask(new Object[] {env.executorId(), address.encode()});
                return;
            } catch (Exception e) {
                LOG.warn("The driver has not taken Laneway's address. Until it does, others fetch"
                    + " from this executor by Spark's own transport: {}", e.toString());
            }
            try {
                TimeUnit.SECONDS.sleep(pause);
            } catch (InterruptedException e) {
                return;
            }
            pause = Math.min(2 * pause, LONGEST_PAUSE_SECONDS);
        }
    }

    /** Null if that executor is gone or does not run Laneway. Throws if the driver is silent. */
    ExecutorAddress find(String executorId) throws IOException {
        byte[] address = ask(executorId);
        return address.length == 0 ? null : ExecutorAddress.decode(address);
    }

    private byte[] ask(Object message) {
        if (driver == null) {
            driver = RpcUtils.makeDriverRef(NAME, env.conf(), env.rpcEnv());
        }
        return driver.askSync(message, ClassTag$.MODULE$.<byte[]>apply(byte[].class));
    }

    private static final class Entry {
        final RpcAddress sender;
        final byte[] address;

        Entry(RpcAddress sender, byte[] address) {
            this.sender = sender;
            this.address = address;
        }
    }

    private static final class Directory implements RpcEndpoint {
        private final RpcEnv rpcEnv;
        private final Map<String, Entry> entries = new ConcurrentHashMap<>();

        Directory(RpcEnv rpcEnv) {
            this.rpcEnv = rpcEnv;
        }

        @Override
        public RpcEnv rpcEnv() {
            return rpcEnv;
        }

        @Override
        public PartialFunction<Object, BoxedUnit> receiveAndReply(RpcCallContext call) {
            return new AbstractPartialFunction<Object, BoxedUnit>() {
                @Override
                public boolean isDefinedAt(Object message) {
                    return message instanceof String || message instanceof Object[];
                }

                @Override
                public BoxedUnit apply(Object message) {
                    call.reply(answer(message, call.senderAddress()));
                    return BoxedUnit.UNIT;
                }
            };
        }

        @Override
        public void onDisconnected(RpcAddress sender) {
            entries.values().removeIf(entry -> sender.equals(entry.sender));
        }

        private byte[] answer(Object message, RpcAddress sender) {
            if (message instanceof Object[]) {
                Object[] pair = (Object[]) message;
                entries.put((String) pair[0], new Entry(sender, (byte[]) pair[1]));
                return new byte[0];
            }
            Entry entry = entries.get((String) message);
            return entry == null ? new byte[0] : entry.address;
        }
    }
}
