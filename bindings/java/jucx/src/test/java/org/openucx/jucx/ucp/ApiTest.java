package org.openucx.jucx.ucp;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.lang.reflect.Field;
import java.lang.reflect.Member;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.jar.JarFile;
import java.util.stream.Stream;
import java.util.zip.ZipEntry;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.openucx.jucx.ucs.UcsConstants;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

class ApiTest {
    /** What a caller or a subclass can see, with inherited members. */
    private static Set<String> signatures(Class<?> type) {
        Set<String> found = new TreeSet<>();
        found.add("modifiers " + (type.getModifiers() & (Modifier.FINAL | Modifier.ABSTRACT)));
        Arrays.stream(type.getInterfaces()).forEach(parent -> found.add(parent.toString()));
        Arrays.stream(type.getConstructors()).forEach(member -> found.add(member.toString()));
        for (Class<?> owner = type; owner != null; owner = owner.getSuperclass()) {
            found.add(owner.toString());
            Stream.<Member>concat(Arrays.stream(owner.getDeclaredMethods()),
                                  Arrays.stream(owner.getDeclaredFields()))
                .filter(ApiTest::isVisible).forEach(member -> found.add(describe(member)));
        }
        return found;
    }

    private static boolean isVisible(Member member) {
        return (member.getModifiers() & (Modifier.PUBLIC | Modifier.PROTECTED)) != 0;
    }

    private static String describe(Member member) {
        String head = Modifier.toString(
            member.getModifiers() & (Modifier.PUBLIC | Modifier.STATIC | Modifier.ABSTRACT));
        if (member instanceof Method method) {
            return head + " " + method.getReturnType() + " " + method.getName()
                + List.of(method.getParameterTypes()) + List.of(method.getExceptionTypes());
        }
        return head + " " + ((Field) member).getType() + " " + member.getName();
    }

    @Test
    void offersEverySignatureOfUcxsBinding() throws Exception {
        Path reference = Path.of("target/reference/jucx.jar");
        List<String> missing = new ArrayList<>();
        int compared = 0;
        try (JarFile jar = new JarFile(reference.toFile());
             URLClassLoader loader = new URLClassLoader(new URL[] {reference.toUri().toURL()},
                                                        ClassLoader.getPlatformClassLoader())) {
            for (String file : jar.stream().map(ZipEntry::getName).toList()) {
                if (!file.endsWith(".class") || file.contains("/examples/")) {
                    continue;
                }
                String name = file.replace(".class", "").replace('/', '.');
                Set<String> theirs = signatures(Class.forName(name, false, loader));
                theirs.removeAll(signatures(Class.forName(name)));
                theirs.forEach(signature -> missing.add(name + ": " + signature));
                compared++;
            }
        }
        assertEquals(List.of(), missing);
        assertEquals(31, compared);
    }

    @Test
    void constantsHaveTheValuesOfTheCHeaders(@TempDir Path folder) throws Exception {
        List<String> lines = new ArrayList<>(List.of("#include <ucp/api/ucp.h>"));
        for (Class<?> type : List.of(UcpConstants.class, STATUS.class, MEMORY_TYPE.class,
                                     UcsConstants.ThreadMode.class)) {
            for (Field field : type.getDeclaredFields()) {
                lines.add("_Static_assert(%1$s == %2$s, \"%1$s\");"
                    .formatted(field.getName(), field.get(null)));
            }
        }
        Path source = Files.write(folder.resolve("constants.c"), lines);
        Process compiler = new ProcessBuilder("cc", "-fsyntax-only", "-I../../../src",
                                              source.toString()).redirectErrorStream(true).start();
        assertEquals(List.of(), compiler.inputReader().lines().toList());
        assertEquals(0, compiler.waitFor());
    }
}
