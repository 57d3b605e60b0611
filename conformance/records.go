package conformance

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

// What follows is for the cases that put records.

const (
	// longKeep outlasts any case, and bounds what one that fails leaves behind.
	longKeep = 10 * time.Minute
	// shortKeep is for a record whose end a case waits for. It is no whole number of
	// seconds, so a store that rounds it down is found out.
	shortKeep = 1400 * time.Millisecond
)

// recorder opens a client, or skips the case if the backend has no records.
func (e *env) recorder() *peer {
	p := e.client()
	if !p.hasRecords() {
		lease := e.lock(p.writer())
		e.unsupported(lease.Put(e.ctx, nil, 0), "records")
	}
	return p
}

func (p *peer) hasRecords() bool {
	_, err := p.Get(p.e.ctx, "probe")
	return !errors.Is(err, errors.ErrUnsupported)
}

func (e *env) put(lease *dlock.Lease, value string) { e.putFor(lease, value, longKeep) }

func (e *env) putFor(lease *dlock.Lease, value string, keep time.Duration) {
	e.must(lease.Put(e.ctx, []byte(value), keep), "Put")
}

// write puts a record under a hold of its own, and returns the token.
func (p *peer) write(name, value string, keep time.Duration) int64 {
	lease := p.e.lock(p.Mutex(name))
	p.e.putFor(lease, value, keep)
	p.e.unlock(lease)
	return lease.Token()
}

// get returns the zero Record if there is none.
func (p *peer) get(name string) dlock.Record {
	r, err := p.Get(p.e.ctx, name)
	if !errors.Is(err, dlock.ErrNoRecord) {
		p.e.must(err, "Get")
	}
	return r
}

func (p *peer) gets(name, value string, token int64) {
	if r := p.get(name); string(r.Value) != value || r.Token != token {
		p.e.fatalf("Get of %.40q gives %s, want %s", name, describeRecord(r.Value, r.Token), describeRecord([]byte(value), token))
	}
}

func (p *peer) getsNothing(name string) { p.gets(name, "", 0) }

// expires waits for a record with a short keep to go.
func (p *peer) expires(name string) {
	p.e.eventually(shortKeep+p.e.recovery(), "a record to expire", func() bool {
		p.e.sleep(5 * poll)
		return p.get(name).Token == 0
	})
}

// A bareHold is a ticket of a bare peer, with the token that its puts show.
type bareHold struct {
	backend.Ticket
	p     *peer
	token int64
}

func (p *peer) hold(t backend.Ticket) bareHold {
	return bareHold{t, p, p.enqueue(t, backend.Held).Token}
}

// send makes one attempt at a put.
func (h bareHold) send(ctx context.Context, seq int64, value string, keep time.Duration) (backend.Status, error) {
	return h.p.tap.Put(ctx, h.Ticket, backend.Record{Value: []byte(value), Token: h.token, Seq: seq}, keep)
}

// put insists on an answer. The value also says, in a failure, what the put was.
func (h bareHold) put(seq int64, value string, keep time.Duration, want backend.Status) {
	h.p.beat()
	got := insist(h.p.e, "Put", func(ctx context.Context) (backend.Status, error) { return h.send(ctx, seq, value, keep) })
	if got != want && (got != backend.Revoked || want != backend.Held) {
		h.p.e.fatalf("Put (%s) reported %s, want %s", value, statusNames[got], statusNames[want])
	}
}

// eraseRecords ends a case that has passed. Records outlive their clients, and the
// suite leaves nothing on a server that it has borrowed.
func (e *env) eraseRecords() {
	e.mu.Lock()
	peers, leases := slices.Clone(e.peers), slices.Clone(e.leases)
	e.mu.Unlock()
	var names []string
	for _, p := range peers {
		for _, t := range p.tap.putters() {
			names = append(names, t.Name)
		}
	}
	if len(names) == 0 {
		return
	}
	for _, p := range peers {
		if p.heal(); p.Client == nil { // a bare peer's tickets can last as long as its session
			for _, t := range p.tap.putters() {
				p.remove(t)
			}
		}
	}
	for _, lease := range leases {
		_ = e.release(lease)
	}
	slices.Sort(names)
	p := peers[0]
	for _, name := range slices.Compact(names) {
		if p.get(name).Token != 0 {
			lease := e.start(e.ctx, p.Mutex(name)).granted(e.recovery())
			e.putFor(lease, "", 0)
			e.unlock(lease)
		}
	}
}
