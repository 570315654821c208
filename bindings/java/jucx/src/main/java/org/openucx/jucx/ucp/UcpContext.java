package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Locale;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;
import org.openucx.jucx.UcxUtils;

/** Devices and mapped memory: the first object to make. Any thread may use it. */
public class UcpContext extends UcxNativeStruct implements Closeable {
    /** Peers may access registered buffers, so the collector must not take an open context. */
    private static final Set<UcpContext> OPEN = ConcurrentHashMap.newKeySet();

    /** Guards the fields below and those of the memory. It is taken after a worker's lock. */
    final Object lock = new Object();
    final long features;
    final Set<Engine> workers = new HashSet<>();
    final Set<UcpMemory> memories = new HashSet<>();
    long handle;
    private boolean closed;

    @SuppressWarnings("this-escape")
    public UcpContext(UcpParams params) {
        Native.load();
        features = params.features;
        if (features == 0) {
            throw new UcxException(
                "A context needs a feature; call requestTagFeature or one of its kin");
        }
        long config = Checks.succeeded(Native.configRead(), "read the UCX_ settings");
        try {
            params.config.forEach((name, value) -> Checks.succeeded(
                Native.configModify(config, name, value), "set " + describe(name, value)));
            handle = Checks.succeeded(
                Native.contextCreate(config, params.fields(), features, params.tagSenderMask,
                                     params.estimatedNumEps),
                "make a context");
        } finally {
            Native.configRelease(config);
        }
        setNativeId(handle);
        OPEN.add(this);
    }

    /** Closes the context's workers and memory too. */
    @Override
    public void close() {
        List<Engine> open;
        synchronized (lock) {
            closed = true;
            setNativeId(null);
            open = new ArrayList<>(workers);
        }
        open.forEach(Engine::close);
        destroyIfUnused();
    }

    /** A bit for each usable memory type, for {@code MEMORY_TYPE.isMemTypeSupported}. */
    public long getMemoryTypesMask() {
        synchronized (lock) {
            return Checks.succeeded(Native.contextMemoryTypes(openHandle()), "query the context");
        }
    }

    public UcpWorker newWorker(UcpWorkerParams params) {
        return new UcpWorker(this, params);
    }

    /** Maps a direct buffer's remaining bytes, and keeps the buffer until the result is closed. */
    public UcpMemory registerMemory(ByteBuffer buf) {
        UcpMemMapParams params =
            new UcpMemMapParams().setAddress(UcxUtils.getAddress(buf)).setLength(buf.remaining());
        if (buf.isReadOnly()) {
            params.setProtection(UcpConstants.UCP_MEM_MAP_PROT_LOCAL_READ
                | UcpConstants.UCP_MEM_MAP_PROT_REMOTE_READ);
        }
        return new UcpMemory(this, params, buf);
    }

    /** Maps what a peer described with {@link UcpMemory#getExportedMkeyBuffer}. */
    public UcpMemory importMemory(ByteBuffer exportedMemh) {
        ByteBuffer copy = Checks.padded(exportedMemh);
        // Holding its lock keeps the copy from the collector. Java 8 has no reachabilityFence.
        synchronized (copy) {
            return memoryMap(new UcpMemMapParams().setExportedMemh(UcxUtils.getAddress(copy)));
        }
    }

    /** Maps or allocates host or device memory, for all workers of this context. */
    public UcpMemory memoryMap(UcpMemMapParams params) {
        return new UcpMemory(this, params, null);
    }

    private static String describe(String setting, String value) {
        boolean isSecret = setting.trim().toUpperCase(Locale.ROOT).endsWith("KEY");
        return setting + " to " + (isSecret ? "(hidden)" : "'" + value + "'");
    }

    long openHandle() {
        if (closed) {
            throw Checks.closed("context");
        }
        return handle;
    }

    /** A worker that is closed from its own handler ends later, and the context waits for it. */
    void destroyIfUnused() {
        synchronized (lock) {
            if (closed && handle != 0 && workers.isEmpty()) {
                new ArrayList<>(memories).forEach(UcpMemory::close);
                Native.contextDestroy(handle);
                handle = 0;
                OPEN.remove(this);
            }
        }
    }
}
