package redis

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock/internal/redisnode"
)

// waiters wakes this client's waiting tickets. It is the node's Listener.
//
// A ticket is known here only once its reply has said that it must wait, so a free
// lock costs nothing. News can overtake that reply. So news for nobody is counted,
// and a ticket asks again if there was any while its request was in flight.
type waiters struct {
	strays atomic.Int64 // rises under mu
	count  atomic.Int64 // len(byID)

	mu   sync.Mutex
	byID map[string]*waiter
}

// A waiter is one ticket, from its Enqueue's reply to the end of its Wait.
// waiters.mu guards it.
type waiter struct {
	woken   bool
	asleep  chan struct{} // set while Wait blocks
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

func (ws *waiters) drop(id string) {
	if ws.count.Load() == 0 {
		return
	}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.dropLocked(id)
}

func (ws *waiters) dropLocked(id string) {
	if w := ws.byID[id]; w != nil {
		w.recheck.Stop()
		delete(ws.byID, id)
		ws.count.Add(-1)
	}
}

// with calls fn on the waiter of that ID, if there is one.
func (ws *waiters) with(id string, fn func(*waiter)) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byID[id]; w != nil {
		fn(w)
	}
}

// tell is like with, for news from the server.
func (ws *waiters) tell(id string, fn func(*waiter)) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byID[id]; w != nil {
		fn(w)
	} else {
		ws.strays.Add(1)
	}
}

// queued notes a reply that says Waiting, to a request that was made after so many
// strays. A lapse publishes nothing, so the reply says when one could come.
func (ws *waiters) queued(id string, r redisnode.Reply, strays int64) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.dropLocked(id)
	recheck := time.AfterFunc(r.Recheck, func() { ws.with(id, (*waiter).wake) })
	ws.byID[id] = &waiter{woken: ws.strays.Load() != strays, queued: r.Token, recheck: recheck}
	ws.count.Add(1)
}

// renewed puts the recheck off, so that it never comes while all ahead are alive.
func (ws *waiters) renewed(id string, r redisnode.Reply) {
	ws.with(id, func(w *waiter) { w.recheck.Reset(r.Recheck) })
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
	ws.tell(id, func(w *waiter) {
		w.granted = token
		w.wake()
	})
}

// Look gets an empty ID from the message that tests the channel.
func (ws *waiters) Look(id string) {
	if id != "" {
		ws.tell(id, (*waiter).wake)
	}
}

func (ws *waiters) Missed() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.strays.Add(1)
	for _, w := range ws.byID {
		w.wake()
	}
}
