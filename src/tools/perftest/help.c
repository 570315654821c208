#include "help.h"

#include "params.h"

#include <stdio.h>

void perf_print_help(void)
{
    puts("Usage: ucx_perftest [OPTION]...                 wait for a client\n"
         "       ucx_perftest SERVER -t TEST [OPTION]...  run a test against that server\n"
         "       ucx_perftest --spawn -t TEST [OPTION]... start both sides on this machine\n"
         "       ucx_perftest -l -t TEST [OPTION]...      one process talks to itself\n"
         "Measures latency, bandwidth and message rate. The server takes its tests from the\n"
         "client. Choose transports with UCX_TLS and UCX_NET_DEVICES.\n"
         "\nTests:");
    for (uint64_t i = 0; perf_test(i) != NULL; i++) {
        printf("  %-20s %s\n", perf_test(i)->name, perf_test(i)->description);
    }
    puts("\nOptions of a test, also allowed in batch files:\n"
         "  -t TEST              the test\n"
         "  -s SIZE[:N],...      message size (8), or the sizes of its entries, each N times\n"
         "  -n COUNT             iterations (1000000; in a sweep, fewer as the size grows)\n"
         "  -w COUNT             warm-up iterations (a tenth of -n, at most 10000)\n"
         "  -O COUNT             outstanding operations (32 or 1, by test)\n"
         "  -m SEND[,RECV]       memory types: host (default), cuda, cuda-managed, rocm,\n"
         "                       rocm-managed, ze-host, ze-device, ze-managed\n"
         "  -D SEND[,RECV]       layouts: contig (default) or iov\n"
         "  -i SIZE              distance between the starts of iov entries (0: no gaps)\n"
         "  -T COUNT             threads, each with its own worker (1)\n"
         "  -M MODE              thread mode: single (default), serialized or multi\n"
         "  -E MODE              wait by poll (default) or sleep\n"
         "  -I                   enable wake-up without sleeping\n"
         "  -e                   turn on peer error handling\n"
         "  -B                   map memory with the NONBLOCK flag\n"
         "  -z                   pass the memory handle with each operation\n"
         "  -C                   tags: receive with a wildcard\n"
         "  -U                   tags: probe, so that every message is unexpected\n"
         "  -r MODE              streams: receive by recv (default) or recv_data\n"
         "  -H SIZE              active messages: header size, not counted in -s (0)\n"
         "  -y                   active messages: copy eager data to the receive buffer\n"
         "  -o                   RMA and atomics: the responder does not progress\n"
         "  --verify             check every byte of every message, inside the timing\n"
         "\nOptions of the run:\n"
         "  --sweep MIN:MAX[:F]  run at each size from MIN to MAX, multiplying by F (2)\n"
         "  -b FILE              run each line of FILE: a name, then options of a test.\n"
         "                       With several files, every combination of lines runs\n"
         "  --spawn              start the server as a child process\n"
         "  -l                   use a loopback endpoint, with no server\n"
         "  -p PORT              the server's TCP port (13337)\n"
         "  -6                   set up over IPv6\n"
         "  -c CPU,...           pin to these CPUs; --spawn gives each side half of them\n"
         "\nOutput:\n"
         "  -R RANK              the percentile in the first column of times (50)\n"
         "  --percentiles        add the 50th, 90th, 99th and 99.9th, and the longest time\n"
         "  -f                   print only final figures\n"
         "  -v, --csv            print CSV\n"
         "  --json               print JSON\n"
         "  -N                   group digits as the locale does\n"
         "  -X                   add the transports and devices in use\n"
         "  -q                   print no error messages\n"
         "  -h, --help           print this text");
}
