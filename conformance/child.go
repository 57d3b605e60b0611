package conformance

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

const childVar = "DLOCK_CONFORMANCE_CHILD"

var childMainCalled atomic.Bool

// ChildMain lets the suite run this binary again as a child process, to kill or
// freeze a real holder. Call it first in TestMain, or in main before [Check]. In
// a child it never returns; otherwise it returns at once.
func ChildMain() {
	childMainCalled.Store(true)
	if os.Getenv(childVar) == "" {
		return
	}
	err := serveParent()
	fmt.Fprintln(os.Stderr, "conformance child:", err)
	os.Exit(1)
}

// A message is an order on a child's standard input, or a reply on its output.
type message struct {
	Verb  verb
	Text  string
	Token int64
	Setup *childSetup
}

type verb string

const (
	verbOpen   verb = "open"
	verbLock   verb = "lock"   // Text names the side
	verbErr    verb = "err"    // of the lease
	verbUnlock verb = "unlock" // of the lease
	verbPut    verb = "put"    // Text is the value
	verbCount  verb = "count"  // Text names the file
	// verbRoute goes the other way: the child asks how to reach an address.
	verbRoute verb = "route"
)

type childSetup struct {
	URL      string
	Settings backend.Settings
	// Routed says that only the parent can reach the servers.
	Routed bool
}

// lostText is the reply for an error that is dlock.ErrLost.
const lostText = "lost"

// A worker is the child's end.
type worker struct {
	client *dlock.Client
	lease  *dlock.Lease

	outMu   sync.Mutex
	out     *json.Encoder
	routeMu sync.Mutex
	routes  chan string
}

func serveParent() error {
	w := &worker{out: json.NewEncoder(os.Stdout), routes: make(chan string, 1)}
	in := json.NewDecoder(os.Stdin)
	orders := make(chan message, 1)
	go func() {
		for order := range orders {
			reply := message{Verb: order.Verb}
			switch err := w.obey(order, &reply); {
			case errors.Is(err, dlock.ErrLost):
				reply.Text = lostText
			case err != nil:
				reply.Text = err.Error()
			}
			w.send(reply)
		}
	}()
	for {
		var m message
		if err := in.Decode(&m); err != nil {
			return err // the parent is gone
		}
		if m.Verb == verbRoute {
			w.routes <- m.Text
		} else {
			orders <- m
		}
	}
}

func (w *worker) send(m message) {
	w.outMu.Lock()
	defer w.outMu.Unlock()
	_ = w.out.Encode(m) // if the parent is gone, the input ends too
}

func (w *worker) obey(order message, reply *message) (err error) {
	ctx := context.Background()
	switch order.Verb {
	case verbOpen:
		return w.open(ctx, order.Setup)
	case verbLock:
		for _, s := range []side{writer, reader, permit, multi} {
			if s.name == order.Text {
				if w.lease, err = s.subject(w.client).Lock(ctx); err == nil {
					reply.Token = w.lease.Token()
				}
				return err
			}
		}
	case verbErr:
		return w.lease.Err()
	case verbUnlock:
		return w.lease.Unlock()
	case verbPut:
		return w.lease.Put(ctx, []byte(order.Text), longKeep)
	case verbCount:
		for i := 0; i < increments && err == nil; i++ {
			err = dlock.Do(ctx, w.client.Mutex(lockName), func(context.Context, *dlock.Lease) error {
				return increment(order.Text)
			})
		}
		return err
	}
	return fmt.Errorf("unknown order %s %s", order.Verb, order.Text)
}

func (w *worker) open(ctx context.Context, setup *childSetup) error {
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		if setup.Routed {
			w.routeMu.Lock()
			w.send(message{Verb: verbRoute, Text: addr})
			network, addr = "tcp", <-w.routes
			w.routeMu.Unlock()
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	b, err := openURL(ctx, setup.URL, Config{Settings: setup.Settings, Dial: dial})
	if err == nil {
		w.client, err = dlock.New(b)
	}
	return err
}

// increment adds 1 to the number in a file, with no lock of its own. The number
// only grows, so it is written over the old one: to truncate would cost a flush.
func increment(path string) error {
	n, err := readNumber(path)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(strconv.Itoa(n + 1))
	return errors.Join(err, f.Close())
}

func readNumber(path string) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(text))
}
