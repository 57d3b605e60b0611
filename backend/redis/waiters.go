package redis

import (
	"context"
	"sync"
	"time"

	"github.com/dlock/dlock/internal/redisnode"
)

// waiters wakes this client's waiting tickets. It is the node's Listener.
type waiters struct {
	mu   sync.Mutex
	byID map[string]*waiter
}

// A waiter is one ticket, from just before its Enqueue to the end of its Wait.
// waiters.mu guards it.
type waiter struct {
	woken   bool
	asleep  chan struct{} // set while Wait blocks; most tickets never wait
	queued  int64         // the token in the reply to the request
	granted int64         // the token in the news of the grant
	recheck *time.Timer
}

func (w *waiter) wake() {
	if w.woken = true; w.asleep != nil {
		close(w.asleep)
		w.asleep = nil
	}
}

// add comes before the request, since a grant can overtake the reply.
func (ws *waiters) add(id string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.dropLocked(id)
	ws.byID[id] = &waiter{}
}

func (ws *waiters) drop(id string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.dropLocked(id)
}

func (ws *waiters) dropLocked(id string) {
	if w := ws.byID[id]; w != nil && w.recheck != nil {
		w.recheck.Stop()
	}
	delete(ws.byID, id)
}

// with calls fn on the waiter of that ID, if there is one.
func (ws *waiters) with(id string, fn func(*waiter)) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byID[id]; w != nil {
		fn(w)
	}
}

// queued notes a reply that says Waiting. A lapse publishes nothing, so the reply
// says when one could come.
func (ws *waiters) queued(id string, r redisnode.Reply) {
	ws.with(id, func(w *waiter) {
		w.queued, w.recheck = r.Token, time.AfterFunc(r.Recheck, func() { ws.Look(id) })
	})
}

// renewed puts the recheck off, so that it never comes while all ahead are alive.
func (ws *waiters) renewed(id string, r redisnode.Reply) {
	ws.with(id, func(w *waiter) {
		if w.recheck != nil {
			w.recheck.Reset(r.Recheck)
		}
	})
}

// wait blocks until the waiter is woken. It returns the ticket's token if the
// server has granted it, and otherwise zero. A grant with another token was for
// an entry that has since lapsed and been added anew.
func (ws *waiters) wait(ctx context.Context, id string) (token int64, err error) {
	defer ws.drop(id)
	var asleep chan struct{}
	ws.with(id, func(w *waiter) {
		if !w.woken {
			asleep = make(chan struct{})
			w.asleep = asleep
		}
	})
	if asleep != nil {
		select {
		case <-asleep:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
	ws.with(id, func(w *waiter) {
		if w.granted == w.queued {
			token = w.granted
		}
	})
	return token, nil
}

func (ws *waiters) Granted(id string, token int64) {
	ws.with(id, func(w *waiter) {
		w.granted = token
		w.wake()
	})
}

func (ws *waiters) Look(id string) { ws.with(id, (*waiter).wake) }

func (ws *waiters) Missed() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, w := range ws.byID {
		w.wake()
	}
}
