package workload

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock"
)

// A Client is one process that takes locks. It outlives the dlock clients that
// it opens.
type Client struct {
	Name  string
	Grace time.Duration
	// Open opens the next dlock client. It is needed only for the action Close,
	// and for Restart.
	Open func(context.Context) (*dlock.Client, error)
	// Closing, if set, is called before Restart closes a client.
	Closing func(*dlock.Client)
	// Stall, if set, is called before a worker takes or gives up a lock, and
	// blocks for as long as the worker is to be held up.
	Stall func()

	current    atomic.Pointer[dlock.Client]
	restarting atomic.Bool
}

// Current returns the dlock client in use. During a restart, that is a closed one.
func (c *Client) Current() *dlock.Client { return c.current.Load() }

// Use makes client the current one.
func (c *Client) Use(client *dlock.Client) { c.current.Store(client) }

// Restart closes the current client and opens another, through any outage. It
// does nothing while another restart is under way.
func (c *Client) Restart(ctx context.Context) error {
	if !c.restarting.CompareAndSwap(false, true) {
		return nil
	}
	defer c.restarting.Store(false)
	if c.Closing != nil {
		c.Closing(c.Current())
	}
	_ = c.Current().Close() // a connection that a fault has broken may fail to close
	for {
		next, err := c.Open(ctx)
		if err == nil {
			c.Use(next)
		}
		if !errors.Is(err, dlock.ErrUnavailable) {
			return err
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (c *Client) stall() {
	if c.Stall != nil {
		c.Stall()
	}
}
