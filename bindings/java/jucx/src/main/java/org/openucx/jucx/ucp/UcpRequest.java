package org.openucx.jucx.ucp;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.laneway.jni.Native;
import org.laneway.jni.Segments;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;
import org.openucx.jucx.UcxParams;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** One operation. It needs no closing, and any thread may ask how it stands. */
public class UcpRequest extends UcxNativeStruct {
    private static final int IOV_ENTRY_SIZE = 16;

    // The arguments of Native.post.
    final int operation;
    long address;
    long size;
    int layout = Native.LAYOUT_CONTIGUOUS;
    long first;
    long second;
    int third;
    int flags;
    int memoryType = MEMORY_TYPE.UCS_MEMORY_TYPE_UNKNOWN;

    // What the operation uses. The worker keeps a pending request, and with it these.
    UcxCallback callback;
    ByteBuffer buffer;
    UcpEndpoint endpoint;
    UcpMemory memory;
    UcpRemoteKey key;
    UcpTagMessage message;
    UcpAmData data;

    Engine engine;
    /** The native request while it is pending. */
    long handle;
    long recvSize;
    long senderTag;
    /** Inverted, so that a new request is in progress without a volatile write. */
    private volatile int outcome;

    UcpRequest(int operation, UcxCallback callback) {
        this.operation = operation;
        this.callback = callback;
    }

    /** The bytes that a complete receive took, or that a truncated tagged message had. */
    public long getRecvSize() {
        return isCompleted() ? recvSize : 0;
    }

    /** The tag that a complete tagged receive matched. */
    public long getSenderTag() {
        return isCompleted() ? senderTag : 0;
    }

    /** Whether the operation has ended, well or not. */
    public boolean isCompleted() {
        return outcome != 0;
    }

    /** {@code UCS_INPROGRESS}, {@code UCS_OK} or an error. */
    public int getStatus() {
        return STATUS.UCS_INPROGRESS - outcome;
    }

    @Override
    public Long getNativeId() {
        return isCompleted() ? null : handle;
    }

    void setStatus(int status) {
        outcome = STATUS.UCS_INPROGRESS - status;
    }

    UcpRequest from(ByteBuffer source) {
        buffer = source;
        return at(UcxUtils.getAddress(source), source.remaining());
    }

    UcpRequest into(ByteBuffer target) {
        if (target.isReadOnly()) {
            throw new UcxException("A read-only buffer cannot take data; give a writable one");
        }
        return from(target);
    }

    UcpRequest at(long start, long length) {
        Checks.range(start, length);
        address = start;
        size = length;
        return this;
    }

    UcpRequest at(long[] addresses, long[] sizes) {
        UcxParams.checkArraySizes(addresses, sizes);
        buffer = ByteBuffer.allocateDirect(Math.multiplyExact(addresses.length, IOV_ENTRY_SIZE))
            .order(ByteOrder.nativeOrder());
        for (int i = 0; i < addresses.length; i++) {
            Checks.range(addresses[i], sizes[i]);
            buffer.putLong(addresses[i]).putLong(sizes[i]);
        }
        address = Native.bufferAddress(buffer);
        size = addresses.length;
        layout = Native.LAYOUT_IOV;
        return this;
    }

    UcpRequest from(Segments segments) {
        address = segments.table();
        size = segments.count();
        layout = Native.LAYOUT_SEGMENTS;
        return this;
    }

    UcpRequest with(UcpRequestParams params) {
        if (params != null) {
            memoryType = params.memoryType;
            memory = params.memory;
        }
        return this;
    }

    UcpRequest arguments(long firstValue, long secondValue) {
        first = firstValue;
        second = secondValue;
        return this;
    }

    UcpRequest flags(long value) {
        flags = (int) value;
        return this;
    }
}
