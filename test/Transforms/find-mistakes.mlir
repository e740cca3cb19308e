// RUN: attn-opt %s --attn-find-mistakes --verify-diagnostics -o /dev/null

attn.kernel @race(%x: !attn.view<f32[N]>) -> (%y: !attn.view<f32[N]>, %z: !attn.view<f32[N]>) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %all = attn.domain %zero to %n : <i64>
  attn.forall %all : !attn.domain<i64> {
  ^bb0(%i: i64):
    %t = attn.load %x[%i] : <f32[N]>[i64] -> f32
    attn.store %t, %y[%i] : f32, <f32[N]>[i64]
    // expected-warning @+1 {{several parallel iterations store different values}}
    attn.store %t, %z[%zero] : f32, <f32[N]>[i64]
    attn.yield
  }
}
