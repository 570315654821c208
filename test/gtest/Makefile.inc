if HAVE_GTEST
# Another suite reuses the harness by taking these two variables as its CPPFLAGS and LDADD.
HARNESS_CPPFLAGS = $(AM_CPPFLAGS) -I$(top_srcdir)/test/gtest $(GTEST_CFLAGS)
HARNESS_LIBS = libharness.la libucp.la libucs.la $(GTEST_LIBS)

check_LTLIBRARIES += libharness.la
libharness_la_CPPFLAGS = $(HARNESS_CPPFLAGS)
libharness_la_SOURCES = \
    test/gtest/harness/harness.h \
    test/gtest/harness/buffer.cc \
    test/gtest/harness/job.cc \
    test/gtest/harness/listener.h \
    test/gtest/harness/main.cc \
    test/gtest/harness/rank.cc \
    test/gtest/harness/sandbox.cc \
    test/gtest/harness/wire.cc \
    test/gtest/harness/wire.h

THREAD_TESTS = \
    test/gtest/progress_thread_test.cc \
    test/gtest/thread_test.cc \
    test/gtest/wakeup_test.cc

# Those alone, so that ThreadSanitizer's build need not compile the rest.
EXTRA_PROGRAMS = laneway_thread_test
CLEANFILES += laneway_thread_test
laneway_thread_test_CPPFLAGS = $(HARNESS_CPPFLAGS)
laneway_thread_test_LDADD = $(HARNESS_LIBS)
laneway_thread_test_LDFLAGS = $(AM_LDFLAGS) -no-install
laneway_thread_test_SOURCES = $(THREAD_TESTS)

check_PROGRAMS += laneway_gtest
laneway_gtest_CPPFLAGS = $(HARNESS_CPPFLAGS)
laneway_gtest_LDADD = $(HARNESS_LIBS)
laneway_gtest_LDFLAGS = $(AM_LDFLAGS) -no-install
laneway_gtest_SOURCES = \
    $(THREAD_TESTS) \
    src/ucp/proto/chooser.c \
    test/gtest/am_test.cc \
    test/gtest/atomic_test.cc \
    test/gtest/batch_test.cc \
    test/gtest/bulk_test.cc \
    test/gtest/chooser_test.cc \
    test/gtest/context_test.cc \
    test/gtest/datatype_test.cc \
    test/gtest/ending_test.cc \
    test/gtest/endpoint_test.cc \
    test/gtest/harness_test.cc \
    test/gtest/listener_test.cc \
    test/gtest/matching_test.cc \
    test/gtest/memory_test.cc \
    test/gtest/order_test.cc \
    test/gtest/request_test.cc \
    test/gtest/rma_test.cc \
    test/gtest/scheme_test.cc \
    test/gtest/segments_test.cc \
    test/gtest/services_test.cc \
    test/gtest/setting_values_test.cc \
    test/gtest/settings_test.cc \
    test/gtest/sharing_test.cc \
    test/gtest/stream_test.cc \
    test/gtest/tag_test.cc \
    test/gtest/version_test.cc
endif
