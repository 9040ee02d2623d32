# What `cmake --install` installs of the daemon: the component `daemon` is the program, and
# `daemon-files` is all that goes with it.

install(TARGETS tensorlease_program COMPONENT daemon)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME daemon-files)
set(share ${CMAKE_INSTALL_DATADIR})

install(DIRECTORY proto/tensorlease/v1 DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tensorlease
  FILES_MATCHING PATTERN *.proto)
install(FILES man/tensorlease.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(DIRECTORY docs/ TYPE DOC)
install(DIRECTORY config/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
install(DIRECTORY systemd/gpu/ DESTINATION ${share}/tensorlease/gpu)

install(FILES completions/tensorlease.bash DESTINATION ${share}/bash-completion/completions
  RENAME tensorlease)
install(FILES completions/tensorlease.zsh DESTINATION ${share}/zsh/site-functions
  RENAME _tensorlease)
install(FILES completions/tensorlease.fish DESTINATION ${share}/fish/vendor_completions.d)

# systemd looks in lib/, whatever the folder for libraries is called.
install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME tensorlease.conf)
install(FILES systemd/tmpfiles.conf DESTINATION lib/tmpfiles.d RENAME tensorlease.conf)

install(FILES systemd/user/tensorlease.service DESTINATION ${share}/systemd/user)

configure_file(cmake/InstallService.cmake.in InstallService.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallService.cmake)

unset(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME)
