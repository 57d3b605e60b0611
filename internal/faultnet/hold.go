package faultnet

import "slices"

// A Hold keeps requests back, so that a test can act between two steps of a
// client's operation. Replies and dials go on meanwhile.
type Hold struct {
	proxy            *Proxy
	caught, released chan struct{}

	// The proxy's mutex guards these.
	skip    int
	oneConn bool
	first   *link // where the first request was caught
}

// HoldRequests lets skip requests pass, and keeps back all that follow. It takes
// over from an earlier hold, which keeps only what it has caught.
func (p *Proxy) HoldRequests(skip int) *Hold { return p.hold(skip, false) }

// HoldConnection is like [Proxy.HoldRequests], but keeps back only the connection
// of the first request that it catches, so the client can overtake itself.
func (p *Proxy) HoldConnection(skip int) *Hold { return p.hold(skip, true) }

func (p *Proxy) hold(skip int, oneConn bool) *Hold {
	h := &Hold{proxy: p, caught: make(chan struct{}), released: make(chan struct{}), skip: skip, oneConn: oneConn}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holds = append(p.holds, h)
	return h
}

// Caught is closed when the first request has been kept back.
func (h *Hold) Caught() <-chan struct{} { return h.caught }

// Release sends on what was kept back, and ends the hold. So does [Proxy.Heal].
func (h *Hold) Release() {
	p := h.proxy
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.holds, h); i >= 0 {
		p.holds = slices.Delete(p.holds, i, i+1)
		close(h.released)
	}
}

// catchLocked returns the hold that keeps back a request on l, or nil.
func (p *Proxy) catchLocked(l *link) *Hold {
	if len(p.holds) == 0 {
		return nil
	}
	h := p.holds[len(p.holds)-1]
	if h.first == nil {
		if h.skip--; h.skip >= 0 {
			return nil
		}
		h.first = l
		close(h.caught)
	}
	if h.oneConn && l != h.first {
		return nil
	}
	return h
}
