package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.nio.ByteBuffer;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;

/** Mapped memory, which a peer that has its key can put to and get from. */
public class UcpMemory extends UcxNativeStruct implements Closeable {
    private final UcpContext context;
    private final long handle;
    private final long address;
    private final long length;
    private final int memoryType;
    private final boolean allocated;
    /** Never read: it keeps a registered buffer from the collector. */
    private ByteBuffer buffer;
    private int operations;
    private volatile boolean closed;

    UcpMemory(UcpContext context, UcpMemMapParams params, ByteBuffer buffer) {
        long[] result = new long[3];
        this.context = context;
        this.buffer = buffer;
        allocated = (params.flags & UcpConstants.UCP_MEM_MAP_ALLOCATE) != 0;
        synchronized (context.lock) {
            handle = Checks.succeeded(
                Native.memoryMap(context.openHandle(), params.fields(), params.getAddress(),
                                 params.getLength(), params.flags, params.protection,
                                 params.memoryType, params.exported, result),
                "map " + params.getLength() + " bytes");
            address = result[0];
            length = result[1];
            memoryType = (int) result[2];
            setNativeId(handle);
            context.memories.add(this);
        }
    }

    /** The same as {@link #close}. */
    public void deregister() {
        close();
    }

    /** A new direct buffer with the key, for the peer's {@link UcpEndpoint#unpackRemoteKey}. */
    public ByteBuffer getRemoteKeyBuffer() {
        return pack(new UcpMemPackParams());
    }

    /** A new direct buffer for the peer's {@link UcpContext#importMemory}. */
    public ByteBuffer getExportedMkeyBuffer() {
        return pack(new UcpMemPackParams().exported());
    }

    /** Throws if the library allocated the memory and it is closed, as the address is then void. */
    public long getAddress() {
        if (allocated && closed) {
            throw Checks.closed("memory");
        }
        return address;
    }

    /** At least the length that was asked for. */
    public long getLength() {
        return length;
    }

    /** One of {@code UcsConstants.MEMORY_TYPE}. */
    public int getMemType() {
        return memoryType;
    }

    /** Unmaps the memory, and frees it if the library allocated it. */
    @Override
    public void close() {
        synchronized (context.lock) {
            if (!closed) {
                closed = true;
                setNativeId(null);
                unmapIfUnused();
            }
        }
    }

    /** Keeps the mapping for an operation on a range of it, until {@link #release}. */
    long acquire(UcpContext user, long start, long size) {
        synchronized (context.lock) {
            if (closed) {
                throw Checks.closed("memory");
            }
            if (user != context) {
                throw new UcxException("The memory is mapped in another context; map it in this");
            }
            if (size != 0 && (start < address || size > length - (start - address))) {
                throw new UcxException("The buffer of " + size + " bytes does not lie within the "
                    + length + " bytes of its memory handle");
            }
            operations++;
            return handle;
        }
    }

    void release() {
        synchronized (context.lock) {
            operations--;
            unmapIfUnused();
        }
    }

    private void unmapIfUnused() {
        if (closed && operations == 0) {
            Native.memoryUnmap(context.handle, handle);
            context.memories.remove(this);
            buffer = null;
        }
    }

    private ByteBuffer pack(UcpMemPackParams params) {
        synchronized (context.lock) {
            if (closed) {
                throw Checks.closed("memory");
            }
            int[] status = new int[1];
            byte[] packed = Native.memoryPack(handle, params.flags, status);
            Checks.succeeded(status[0], "pack the memory's key");
            return Checks.direct(packed);
        }
    }
}
