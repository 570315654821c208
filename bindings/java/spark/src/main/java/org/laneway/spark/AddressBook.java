package org.laneway.spark;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.SparkEnv;
import org.apache.spark.rpc.RpcAddress;
import org.apache.spark.rpc.RpcCallContext;
import org.apache.spark.rpc.RpcEndpoint;
import org.apache.spark.rpc.RpcEndpointRef;
import org.apache.spark.rpc.RpcEnv;
import org.apache.spark.util.RpcUtils;
import scala.PartialFunction;
import scala.reflect.ClassTag$;
import scala.runtime.AbstractPartialFunction;
import scala.runtime.BoxedUnit;

/**
 * The executors' worker addresses, kept at the driver. An address holds the secret that its worker
 * demands, so only those who pass Spark's authentication can connect.
 *
 * <p>Spark reads these messages without the application's jars, so they hold only the JDK's types:
 * an executor's id asks for its address, and an id with an address publishes that.
 */
final class AddressBook {
    /** The number is the version of the whole protocol, so two versions never meet. */
    private static final String NAME = "LanewayAddressBook2";

    private final RpcEndpointRef driver;

    AddressBook(SparkEnv env) {
        driver = RpcUtils.makeDriverRef(NAME, env.conf(), env.rpcEnv());
    }

    /** The driver's side, which lasts as long as its environment. */
    static void serve(RpcEnv rpcEnv) {
        rpcEnv.setupEndpoint(NAME, new Directory(rpcEnv));
    }

    void publish(String executorId, byte[] address) {
        ask(new Object[] {executorId, address});
    }

    /** Null if that executor does not run Laneway. */
    byte[] find(String executorId) {
        byte[] address = ask(executorId);
        return address.length == 0 ? null : address;
    }

    private byte[] ask(Object message) {
        return driver.askSync(message, ClassTag$.MODULE$.<byte[]>apply(byte[].class));
    }

    private record Entry(RpcAddress sender, byte[] address) {}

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
            entries.values().removeIf(entry -> sender.equals(entry.sender()));
        }

        private byte[] answer(Object message, RpcAddress sender) {
            if (message instanceof Object[] pair) {
                entries.put((String) pair[0], new Entry(sender, (byte[]) pair[1]));
                return new byte[0];
            }
            Entry entry = entries.get((String) message);
            return entry == null ? new byte[0] : entry.address();
        }
    }
}
