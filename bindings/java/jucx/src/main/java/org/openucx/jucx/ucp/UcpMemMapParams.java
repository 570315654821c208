package org.openucx.jucx.ucp;

import org.openucx.jucx.UcxParams;

/** The memory that {@link UcpContext#memoryMap} maps, allocates or imports. */
public class UcpMemMapParams extends UcxParams {
    private long address;
    private long length;
    int flags;
    int protection;
    int memoryType;
    long exported;

    public UcpMemMapParams() {}

    @Override
    public UcpMemMapParams clear() {
        super.clear();
        address = 0;
        length = 0;
        flags = 0;
        protection = 0;
        memoryType = 0;
        exported = 0;
        return this;
    }

    /** The start of the caller's memory, or a wish when allocating. */
    public UcpMemMapParams setAddress(long address) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
        this.address = address;
        return this;
    }

    public long getAddress() {
        return address;
    }

    public UcpMemMapParams setLength(long length) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        this.length = Checks.size(length);
        return this;
    }

    public long getLength() {
        return length;
    }

    /** The library allocates. Local peers read such memory fastest. */
    public UcpMemMapParams allocate() {
        return addFlag(UcpConstants.UCP_MEM_MAP_ALLOCATE);
    }

    /** A hint: leave the pages untouched for now. */
    public UcpMemMapParams nonBlocking() {
        return addFlag(UcpConstants.UCP_MEM_MAP_NONBLOCK);
    }

    /** Allocates at exactly the given address, replacing whatever is there. */
    public UcpMemMapParams fixed() {
        return addFlag(UcpConstants.UCP_MEM_MAP_FIXED);
    }

    /** The {@code UCP_MEM_MAP_PROT} flags of {@link UcpConstants}; by default all. */
    public UcpMemMapParams setProtection(long protection) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_PROT;
        this.protection = (int) protection;
        return this;
    }

    /** By default the type is detected, or host when allocating. */
    public UcpMemMapParams setMemoryType(int memoryType) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        this.memoryType = Checks.memoryType(memoryType);
        return this;
    }

    /** The address of what a peer's {@link UcpMemory#getExportedMkeyBuffer} gave. */
    public UcpMemMapParams setExportedMemh(long exportedMemh) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
        exported = exportedMemh;
        return this;
    }

    long fields() {
        return fieldMask;
    }

    private UcpMemMapParams addFlag(int flag) {
        fieldMask |= UcpConstants.UCP_MEM_MAP_PARAM_FIELD_FLAGS;
        flags |= flag;
        return this;
    }
}
