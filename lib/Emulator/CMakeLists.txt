# This needs LLVM's JIT and the host's backend, so it is a library apart, opened on demand.
add_library(attn-emulator MODULE Block.cpp Grid.cpp Instructions.cpp Memory.cpp Retarget.cpp Tma.cpp WarpMma.cpp
                                 Wgmma.cpp ../Runtime/Element.cpp)
set_target_properties(attn-emulator PROPERTIES UNITY_BUILD ON)
# Fibers switch with longjmp, which the fortified version refuses.
target_compile_options(attn-emulator PRIVATE -O2 -U_FORTIFY_SOURCE -fcf-protection=none)
target_link_libraries(attn-emulator PRIVATE LLVM)
