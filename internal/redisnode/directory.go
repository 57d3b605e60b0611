package redisnode

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
)

// A directory is the topology of Sentinel or Cluster. It asks guides, which are
// sentinels or Cluster nodes, where the masters are. go-redis can do that too, but
// it waits for a guide that is silent, and logs what it does.
type directory struct {
	node   *Node
	login  *backend.URL // for the masters
	db     int
	guides *backend.URL // the first guides to ask, and the login for all
	ask    func(ctx context.Context, guide *redis.Client) (view, error)
	reload chan struct{}

	mu      sync.Mutex
	view    view
	masters map[string]master // by address
}

// A view is what one guide says.
type view struct {
	guide  string
	shards []shard  // in the order of their slots
	peers  []string // other guides
}

type shard struct {
	first, last int // slots
	master      string
}

type master struct {
	client *redis.Client
	close  context.CancelFunc
}

// start gets the first view, and then leaves it to keep to stay up to date. No
// request ever waits for a guide.
func (d *directory) start(ctx context.Context, keep func()) error {
	d.node.topology = d
	if err := d.refresh(ctx); err != nil {
		return err
	}
	d.node.tasks.Go(keep)
	return nil
}

func (d *directory) MasterForKey(_ context.Context, key string) (*redis.Client, error) {
	want := int(slot(key))
	d.mu.Lock()
	defer d.mu.Unlock()
	shards := d.view.shards
	i, _ := slices.BinarySearchFunc(shards, want, func(s shard, slot int) int { return s.last - slot })
	if i == len(shards) || shards[i].first > want {
		return nil, fmt.Errorf("redis: no master serves slot %d", want)
	}
	return d.masters[shards[i].master].client, nil
}

func (d *directory) ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) (err error) {
	if d.node.keys.cluster { // slots may have gone to a master that no request has met
		err = d.refresh(ctx)
	}
	d.mu.Lock()
	masters := slices.Collect(maps.Values(d.masters))
	d.mu.Unlock()
	for _, m := range masters {
		err = errors.Join(err, fn(ctx, m.client))
	}
	return err
}

func (d *directory) ReloadState(context.Context) {
	select {
	case d.reload <- struct{}{}:
	default:
	}
}

// refresh adopts the view of the first guide to answer.
func (d *directory) refresh(ctx context.Context) error {
	d.mu.Lock()
	addrs := slices.Concat(d.view.peers, d.guides.Hosts)
	d.mu.Unlock()

	v, err := race(ctx, addrs, func(ctx context.Context, addr string) (view, error) {
		return d.consult(ctx, d.connectGuide(ctx, addr))
	})
	if err == nil {
		d.adopt(v)
	}
	return err
}

func (d *directory) connectGuide(life context.Context, addr string) *redis.Client {
	return Connect(life, d.guides, addr, 0, d.node.cfg.timeout())
}

func (d *directory) consult(ctx context.Context, guide *redis.Client) (view, error) {
	v, err := d.ask(ctx, guide)
	v.guide = guide.Options().Addr
	return v, err
}

// adopt closes the client of a former master, which may still accept writes that
// nobody else sees. That also ends its server, whose waiters then ask the new one.
func (d *directory) adopt(v view) {
	d.mu.Lock()
	defer d.mu.Unlock()
	current := map[string]master{}
	for _, s := range v.shards {
		m, known := d.masters[s.master]
		if !known {
			var life context.Context
			life, m.close = context.WithCancel(d.node.life)
			m.client = Connect(life, d.login, s.master, d.db, d.node.cfg.timeout())
			d.masters[s.master] = m
		}
		current[s.master] = m
	}
	for addr, m := range d.masters {
		if _, still := current[addr]; !still {
			m.close()
		}
	}
	d.view, d.masters = v, current
}
