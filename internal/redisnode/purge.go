package redisnode

import (
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/internal/ability"
)

// Purge is [ability.Purger] for this node's masters.
func (n *Node) Purge(ctx context.Context) error {
	if err := ability.CheckScratch(n.keys.prefix); err != nil {
		return err
	}
	servers, err := n.everyServer(ctx)
	for _, s := range servers {
		if err == nil {
			err = s.purge(ctx)
		}
	}
	return classify(err)
}

func (s *server) purge(ctx context.Context) error {
	for cursor, more := uint64(0), true; more; more = cursor != 0 {
		page, err := s.scan(ctx, cursor)
		if err != nil {
			return err
		}
		var keys []string
		keys, cursor = page.Val()
		if err := s.deleteKeys(ctx, keys); err != nil {
			return err
		}
	}
	return nil
}

// deleteKeys has a command for each, since on Cluster they lie in different slots.
func (s *server) deleteKeys(ctx context.Context, keys []string) error {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.timeout())
	defer cancel()
	_, err := s.client().Pipelined(ctx, func(p redis.Pipeliner) error {
		for _, key := range keys {
			p.Del(ctx, key)
		}
		return nil
	})
	return err
}
