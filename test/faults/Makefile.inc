if HAVE_GTEST
check_PROGRAMS += laneway_faults
laneway_faults_CPPFLAGS = $(HARNESS_CPPFLAGS)
laneway_faults_LDADD = $(HARNESS_LIBS) -ldl
# The program stands in for cross-memory attach, to make it return short.
laneway_faults_LDFLAGS = $(AM_LDFLAGS) -no-install -export-dynamic
laneway_faults_SOURCES = \
    test/faults/faults.h \
    test/faults/faults.cc \
    test/faults/relay.h \
    test/faults/relay.cc \
    test/faults/chaos_test.cc \
    test/faults/connect_test.cc \
    test/faults/container_test.cc \
    test/faults/death_test.cc \
    test/faults/encryption_test.cc \
    test/faults/heap_test.cc \
    test/faults/load_test.cc \
    test/faults/mix_test.cc \
    test/faults/network_test.cc \
    test/faults/process_test.cc \
    test/faults/quota_test.cc \
    test/faults/stopped_test.cc \
    test/faults/stranger_test.cc
endif
