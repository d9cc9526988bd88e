# What `cmake --install` and a wheel hold. Every path is relative, so the tree can be moved.
include(CMakePackageConfigHelpers)

set_target_properties(nibble_io PROPERTIES EXPORT_NAME io)
install(TARGETS nibble nibble_io EXPORT nibble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS nibble_cli)
install(FILES include/nibble.h include/nibble_io.h TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nibble)
install(EXPORT nibble NAMESPACE nibble:: FILE nibbleConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(nibbleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/nibbleConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
function(install_pc name description libraries)
    configure_file(cmake/nibble.pc.in ${name}.pc @ONLY)
    install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
install_pc(nibble "Low-bit matrix multiplication" "-lnibble")
install_pc(nibble_io "Nibble's checkpoint reader" "-lnibble_io -lnibble")

# A wheel goes to machines that have no Jansson.
if(SKBUILD)
    file(REAL_PATH ${JANSSON_LIBRARY} jansson_file)
    install(FILES ${jansson_file} TYPE LIB RENAME libjansson.so.4)
    foreach(name jansson xxhash)
        install(FILES /usr/share/doc/lib${name}-dev/copyright DESTINATION licenses RENAME ${name}
                OPTIONAL)
    endforeach()
endif()
