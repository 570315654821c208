package org.laneway.spark;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.List;

/** How to reach an executor. It holds the workers' secrets, so it must never be logged. */
final class ExecutorAddress {
    /** The packed address of each serving loop's worker. */
    final List<byte[]> workers;
    private final String pidNamespace;
    private final String pid;

    ExecutorAddress(List<byte[]> workers, String pidNamespace, String pid) {
        this.workers = workers;
        this.pidNamespace = pidNamespace;
        this.pid = pid;
    }

    static ExecutorAddress ofThisProcess(List<byte[]> workers) {
        return new ExecutorAddress(workers, ownPidNamespace(), readLink("/proc/self"));
    }

    static ExecutorAddress decode(byte[] bytes) throws IOException {
        DataInputStream input = new DataInputStream(new ByteArrayInputStream(bytes));
        String pidNamespace = input.readUTF();
        String pid = input.readUTF();
        int count = input.readUnsignedByte();
        if (count == 0 || count > Settings.MAX_THREADS) {
            throw new IOException("An executor's address names " + count + " workers");
        }
        List<byte[]> workers = new ArrayList<>();
        while (workers.size() < count) {
            byte[] worker = new byte[input.readUnsignedShort()];
            input.readFully(worker);
            workers.add(worker);
        }
        return new ExecutorAddress(workers, pidNamespace, pid);
    }

    byte[] encode() throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        DataOutputStream output = new DataOutputStream(bytes);
        output.writeUTF(pidNamespace);
        output.writeUTF(pid);
        output.writeByte(workers.size());
        for (byte[] worker : workers) {
            output.writeShort(worker.length);
            output.write(worker);
        }
        return bytes.toByteArray();
    }

    /**
     * Whether this process can open that executor's files through /proc, supposing that they share
     * a host. Executors in different containers cannot.
     */
    boolean showsItsFiles() {
        return !pidNamespace.isEmpty() && pidNamespace.equals(ownPidNamespace())
            && Files.isReadable(Paths.get("/proc", pid, "fd"));
    }

    private static String ownPidNamespace() {
        return readLink("/proc/self/ns/pid");
    }

    /** Empty where /proc does not say. */
    private static String readLink(String path) {
        try {
            return Files.readSymbolicLink(Paths.get(path)).toString();
        } catch (IOException e) {
            return "";
        }
    }
}
