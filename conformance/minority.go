package conformance

import (
	"context"
	"net"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/faultnet"
)

// apart gives the clients that are opened next one network to the first server,
// and another to the rest.
func (e *env) apart() (first, rest *faultnet.Proxy) {
	e.needGuarantee(backend.SurvivesNodeLoss)
	if len(e.h.Addrs) < 3 {
		e.skip("the harness has fewer than three addresses")
	}
	first, rest = e.newProxy(), e.newProxy()
	e.h.Dial = fork(first.Dial, rest.Dial, func(addr string) bool { return addr == e.h.Addrs[0] })
	return first, rest
}

// fork reaches the chosen addresses in one way, and the rest in another.
func fork(chosen, rest backend.DialFunc, choose func(addr string) bool) backend.DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if choose(addr) {
			return chosen(ctx, network, addr)
		}
		return rest(ctx, network, addr)
	}
}

// One server misses a holder, a waiter and a removal, so that it takes the next
// waiter for the holder. Then it is the first to answer.
func renewIgnoresAMinority(e *env) {
	e.client()
	first, rest := e.apart()
	p := e.bare()
	held, missed, next, removed := newTicket(backend.Write), newTicket(backend.Write), newTicket(backend.Write), newTicket(backend.Write)
	removed.Name = "removed"
	p.enqueue(removed, backend.Held)

	first.Refuse()
	p.remove(removed)
	p.enqueue(held, backend.Held)
	p.enqueue(missed, backend.Waiting)

	first.Heal()
	rest.Delay(0, settle/2)
	p.enqueue(next, backend.Waiting)
	p.reports("held, waiting, waiting, removed", []backend.Ticket{held, missed, next, removed},
		backend.Held, backend.Waiting, backend.Waiting, backend.Gone)
}

// One server hears of a lock late, and never of its downgrade. Then it is the
// first to answer.
func inspectIgnoresAMinority(e *env) {
	e.inspector()
	first, rest := e.apart()
	p := e.client()
	p.warm()

	first.Delay(2*settle, 0)
	lease := e.start(e.ctx, p.writer()).granted(e.recovery())
	e.sleep(3 * settle)
	if e.side.mode == backend.Read {
		first.Refuse()
		e.downgrade(lease)
	}

	first.Heal()
	judge := e.client()
	rest.Delay(0, settle/2)
	if got := judge.inspect(); len(got) != 1 || !got[0].Held || got[0].Mode != e.side.mode || got[0].Token != lease.Token() {
		e.fatalf("Inspect gives %+v, want one %s hold with token %d", got, e.side.mode, lease.Token())
	}
	e.unlock(lease)
}
