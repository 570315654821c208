# Read after a build tree's Makefile, whose objects it links again for the jar.
#
# The JNI layer and all of Laneway become one library, with a name of its own and its symbols bound
# to itself. So it cannot be mixed up with another libucp.so.0, installed or already loaded.

JNI_LIBRARY = java/liblaneway_java.so
JNI_MODULES = $(module_LTLIBRARIES:%.la=java/laneway/%.so)
JNI_CORE = libucs.la libuct.la libucp.la
JNI_CPPFLAGS = $(AM_CPPFLAGS) $(CPPFLAGS) -isystem $(JDK)/include -isystem $(JDK)/include/linux
JNI_LINK = $(CC) $(AM_CFLAGS) $(CFLAGS) $(LDFLAGS) -shared -Wl,--strip-debug,-z,nodelete

# Automake's variable $2 for the libtool library $1.
jni_variable = $($(subst .,_,$(subst -,_,$(subst /,_,$1)))_$2)

# What a libtool library is linked from, with its convenience libraries expanded.
jni_inputs = \
    $(foreach object,$(call jni_variable,$1,OBJECTS),$(dir $(object)).libs/$(notdir $(object:.lo=.o))) \
    $(foreach added,$(filter-out $(lib_LTLIBRARIES),$(call jni_variable,$1,LIBADD)), \
        $(if $(filter %.la,$(added)),$(call jni_inputs,$(added)),$(added)))

JNI_CORE_INPUTS = $(foreach library,$(JNI_CORE),$(call jni_inputs,$(library)))

.PHONY: java-native java-native-warnings
java-native: $(JNI_LIBRARY) $(JNI_MODULES)
	printf '%s\n' $(^:java/%=%) >java/files

$(JNI_LIBRARY): $(JNI_CORE) $(wildcard $(JNI_SOURCE)/*)
	$(MKDIR_P) java
	$(JNI_LINK) -fPIC $(JNI_CPPFLAGS) $(JNI_SOURCE)/*.c -o $@ -Wl,-soname,$(@F),-Bsymbolic \
	    -Wl,-z,defs,--version-script,$(JNI_SOURCE)/exports.map \
	    $(sort $(filter %.o,$(JNI_CORE_INPUTS))) $(filter-out %.o,$(JNI_CORE_INPUTS))

java/laneway/%.so: %.la $(JNI_LIBRARY)
	$(MKDIR_P) java/laneway
	$(JNI_LINK) -o $@ $(call jni_inputs,$<) $(JNI_LIBRARY)

java-native-warnings:
	$(JNI_LINK) -Werror -fPIC $(JNI_CPPFLAGS) $(JNI_SOURCE)/*.c -o java/warnings.so

# Automake makes this header only on the way to `all`.
$(JNI_CORE): | config.h
