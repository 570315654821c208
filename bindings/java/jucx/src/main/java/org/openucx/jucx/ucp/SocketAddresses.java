package org.openucx.jucx.ucp;

import java.net.Inet6Address;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.UnknownHostException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Converts to and from Linux's {@code sockaddr_in} and {@code sockaddr_in6}. Null stays null. */
final class SocketAddresses {
    private static final short AF_INET = 2;
    private static final short AF_INET6 = 10;

    private SocketAddresses() {}

    static byte[] encode(InetSocketAddress address) {
        if (address == null) {
            return null;
        }
        if (address.isUnresolved()) {
            throw new UcxException("The host name " + address.getHostString()
                + " is not resolved; give a known name or a number", STATUS.UCS_ERR_INVALID_ADDR);
        }
        InetAddress host = address.getAddress();
        ByteBuffer bytes = ByteBuffer.allocate(host instanceof Inet6Address ? 28 : 16);
        bytes.putShort(2, (short) address.getPort()).order(ByteOrder.nativeOrder());
        if (host instanceof Inet6Address) {
            bytes.putShort(0, AF_INET6).putInt(24, ((Inet6Address) host).getScopeId()).position(8);
        } else {
            bytes.putShort(0, AF_INET).position(4);
        }
        return bytes.put(host.getAddress()).array();
    }

    static InetSocketAddress decode(byte[] sockaddr) {
        if (sockaddr == null) {
            return null;
        }
        ByteBuffer bytes = ByteBuffer.wrap(sockaddr);
        int port = Short.toUnsignedInt(bytes.getShort(2));
        short family = bytes.order(ByteOrder.nativeOrder()).getShort(0);
        if (family != AF_INET && family != AF_INET6) {
            return null;
        }
        byte[] host = family == AF_INET ? Arrays.copyOfRange(sockaddr, 4, 8)
                                        : Arrays.copyOfRange(sockaddr, 8, 24);
        int scope = family == AF_INET ? 0 : bytes.getInt(24);
        try {
            return new InetSocketAddress(scope == 0 ? InetAddress.getByAddress(host)
                : Inet6Address.getByAddress(null, host, scope), port);
        } catch (UnknownHostException impossible) {
            throw new AssertionError("4 and 16 bytes are valid addresses", impossible);
        }
    }
}
